"""What the trainer does after each step: log, evaluate and save."""
