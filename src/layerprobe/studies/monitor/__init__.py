"""Using one probe on its own: running scores, alarms, watching a generation, and its file."""
