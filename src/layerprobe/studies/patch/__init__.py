"""Where in a model the difference between two texts acts on what it predicts."""
