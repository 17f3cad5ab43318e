"""What a run says of its progress."""
