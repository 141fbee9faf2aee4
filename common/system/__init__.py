"""Processes, the console, and how a script ends."""
