"""Recorded runs that measure time and memory. They need the machine to themselves."""
