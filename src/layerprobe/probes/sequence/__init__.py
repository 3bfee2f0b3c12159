"""Probes that read all of a text's tokens, and learn which of them matter."""
