"""Following a video source, and reporting each change of a classifier's answer as an event."""
