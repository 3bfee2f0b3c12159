"""Settings for a process that is ours alone. The library never makes them: they outlast a call."""

import atexit
import gc
import os


def tune_process() -> None:
    # Huge pages spare torch most of its page faults on Linux. It reads this once, when it first allocates.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # torch and transformers import a great many lasting objects, which each full collection walks in vain.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
