"""Measuring speed and memory, and comparing them with other systems (the peers)."""
