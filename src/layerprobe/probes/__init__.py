"""Tensors in, a fitted probe out."""
