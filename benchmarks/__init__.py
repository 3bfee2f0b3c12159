"""Measurements of speed, memory and calibration. Run each as `python -m benchmarks.NAME`."""

import os

# The command line sets this for itself; here the peers get it too.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
