"""What `compare`, `size` and `sweep` share."""
