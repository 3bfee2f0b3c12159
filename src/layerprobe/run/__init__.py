"""A finished run: its result, its probes and its folder."""
