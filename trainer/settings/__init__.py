"""The way from a command line to a run's checked settings."""
