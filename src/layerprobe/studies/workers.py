"""Running a study's jobs here, or on any `concurrent.futures.Executor`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import nullcontext
from typing import TypeVar

from layerprobe.progress import progress

Answer = TypeVar("Answer")


def run_jobs(
    description: str | None,
    function: Callable[..., Answer],
    jobs: Sequence[tuple],
    executor: Executor | None,
) -> list[Answer]:
    """`function(*job)` for each job, in the jobs' order. One failure cancels whatever has not started."""
    with progress(description, len(jobs)) if description else nullcontext(lambda _: None) as advance:
        if executor is None:
            answers = []
            for job in jobs:
                answers.append(function(*job))
                advance(1)
            return answers
        futures = [executor.submit(function, *job) for job in jobs]
        try:
            for future in as_completed(futures):
                future.result()
                advance(1)
        finally:
            for future in futures:
                future.cancel()
        return [future.result() for future in futures]
