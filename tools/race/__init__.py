"""The parts of `make quality`: its clips, its small base model, and one adapter's run."""
