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
    finished: Callable[[int, Answer], None] = lambda *_: None,
) -> list[Answer]:
    """`function(*job)` for each job, in the jobs' order. One failure cancels whatever has not started.

    `finished` is told each job's number and answer, as soon as it has one.
    """
    with progress(description, len(jobs)) if description else nullcontext(lambda _: None) as advance:
        if executor is None:
            answers = []
            for number, job in enumerate(jobs):
                answers.append(function(*job))
                finished(number, answers[-1])
                advance(1)
            return answers
        futures = {executor.submit(function, *job): number for number, job in enumerate(jobs)}
        try:
            for future in as_completed(futures):
                finished(futures[future], future.result())
                advance(1)
        finally:
            for future in futures:
                future.cancel()
        return [future.result() for future in futures]
