"""Image and sound files: their limits, and their content as pixels and samples. Needs no torch."""
