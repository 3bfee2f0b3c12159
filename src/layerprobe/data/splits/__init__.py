"""Keeping train, dev and test apart."""
