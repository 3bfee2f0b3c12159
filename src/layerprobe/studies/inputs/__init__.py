"""Getting a command's data, model and states ready."""
