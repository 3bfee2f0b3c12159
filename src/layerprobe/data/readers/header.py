"""Forwards to `guess.header`."""

from layerprobe.data.readers.guess.header import evident_header

__all__ = ["evident_header"]
