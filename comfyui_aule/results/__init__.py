"""What is shown after a run."""
