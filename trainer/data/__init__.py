"""The way from files on disk to the batches of a step."""
