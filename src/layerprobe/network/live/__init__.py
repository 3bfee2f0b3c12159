"""Reading and editing a model that someone else is calling."""
