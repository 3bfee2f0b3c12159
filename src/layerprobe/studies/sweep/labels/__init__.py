"""The sweep for a label: its probes, baselines and further evidence."""
