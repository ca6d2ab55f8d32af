"""A loaded bundle and its enrolled classes, behind HTTP."""
