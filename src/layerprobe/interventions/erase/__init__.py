"""Erasers, and the behaviour that they damage."""
