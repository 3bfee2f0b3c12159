"""A finished study: its result, its probes and its folder."""
