"""`python -m tools.measure`: repeat the measurements of large jobs and of lossy options."""
