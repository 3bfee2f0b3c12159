"""What the commands that edit a live model share."""
