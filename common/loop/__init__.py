"""What the loop calls between steps: guards, saving, evaluation and logs."""
