"""Erasers, directions, and measures of a model's behaviour under them."""
