"""What happens before the first step, between steps and after the last."""
