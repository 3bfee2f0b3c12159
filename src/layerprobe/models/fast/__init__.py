"""Faster ways to the same states, each checked before it is used."""
