"""From a name, a folder or a loaded object to a network."""
