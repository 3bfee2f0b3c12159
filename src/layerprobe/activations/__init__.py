"""Passages and a model to hidden states, through the on-disk store."""
