"""What a question starts from: rows and a network, either new or those of a saved run."""
