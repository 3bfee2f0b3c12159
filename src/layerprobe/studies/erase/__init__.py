"""The `erase` command."""
