"""The versioned schema of results.json."""
