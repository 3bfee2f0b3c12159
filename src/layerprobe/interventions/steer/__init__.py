"""Prompts, and what a push does to their continuations."""
