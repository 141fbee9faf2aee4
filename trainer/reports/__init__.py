"""The training report, the data report and the model card."""
