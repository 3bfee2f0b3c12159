"""Forwards to `guess.layout`."""

from layerprobe.data.readers.guess.layout import Layout, choose_layout

__all__ = ["Layout", "choose_layout"]
