"""Finding the sites of a network by watching a short pass, so that no architecture need be named."""
