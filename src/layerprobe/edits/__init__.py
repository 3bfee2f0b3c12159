"""What the questions that edit a network share."""
