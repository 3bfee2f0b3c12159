"""A Dask scheduler as a `concurrent.futures.Executor`."""

import uuid
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path

from layerprobe.activations.store import store_folder
from layerprobe.errors import LayerprobeError, listing
from layerprobe.progress import log

_CONNECT_SECONDS = 5


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    """None without an address: the work then stays in this process."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise LayerprobeError("--cluster needs Dask. Install layerprobe[cluster].") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LayerprobeError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address, and that it is running."
        ) from error
    with client:
        if not client.nthreads():
            log.info("Waiting for a worker to join %s.", address)
            client.wait_for_workers(1)
        store_folder().mkdir(parents=True, exist_ok=True)
        marker = store_folder() / f"{uuid.uuid4().hex}.visible"
        marker.touch()
        try:
            blind = [worker for worker, sees in client.run(Path.exists, marker).items() if not sees]
        finally:
            marker.unlink()
        if blind:
            raise LayerprobeError(
                f"These workers cannot see the store at {store_folder()}: {listing(blind, 5)}. "
                "Set LAYERPROBE_CACHE to a folder that every machine shares under the same path."
            )
        yield client.get_executor(pure=False)
