"""A fitted probe on its own: scoring new text, watching a generation, and raising an alarm."""
