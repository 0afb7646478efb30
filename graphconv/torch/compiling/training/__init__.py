"""What the back end needs for training, beyond what it needs for inference."""
