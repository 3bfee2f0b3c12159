"""Tools for working on layerprobe, which are no part of the package."""
