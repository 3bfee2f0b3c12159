"""Results go to stdout; progress, notes and errors go to stderr."""

import json
import logging
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from layerprobe.run.run import Run


class StderrHandler(logging.Handler):
    """Shows each warning once, though a command may open its run several times."""

    def __init__(self, worded: Callable[[str], str]) -> None:
        super().__init__()
        self._worded = worded
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = self._worded(record.getMessage())
        if record.levelno < logging.WARNING:
            say(message, "dim")
        elif not any(
            earlier.endswith(message) for earlier in self._warned
        ):  # it may have named its run first
            self._warned.add(message)
            say(f"Warning: {message}", "yellow")


def say(message: str, style: str = "") -> None:
    from layerprobe.report.terminal import plain

    _console(stderr=True, soft_wrap=True).print(plain(message, style))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("layerprobe").warning("%s", warning)


def show(*parts: "RenderableType") -> None:
    for part in parts:
        _console(highlight=False).print(part)


def show_line(line: str) -> None:
    from layerprobe.report.terminal import plain

    _console(soft_wrap=True).print(plain(line))


def show_json(value: Any) -> None:
    sys.stdout.write(
        json.dumps(value, indent=1, default=lambda record: record.model_dump(mode="json")) + "\n"
    )


def show_run(run: "Run", as_json: bool, *views: "RenderableType") -> None:
    """The whole result as JSON; or the given views, by default the summary, and where the report is."""
    from layerprobe.report.terminal import summary

    if as_json:
        show_json(run.result)
        return
    show(*views or [summary(run.result)])
    show_line(f"\nReport: {Path(run.folder or '') / 'report.html'}")
    if not views:
        show_line(f"More: layerprobe report {shlex.quote(str(run.folder))} --full")


def _console(**options: Any) -> "Console":
    from rich.console import Console

    return Console(**options)
