"""The parts of `make quality`: its clips, its two base models, one adapter's run, and the search for settings."""
