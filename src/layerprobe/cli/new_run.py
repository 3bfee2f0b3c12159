"""How every command that makes a RUN begins and ends."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import layerprobe as lp
from layerprobe.cli.output import show_run
from layerprobe.settings.base import Settings


def check_request(settings: type[Settings], options: dict[str, Any], out: Path, overwrite: bool) -> None:
    """The mistakes that can be caught before torch is even imported."""
    settings.of(options)
    from layerprobe.run.folder import check_destination

    check_destination(out, overwrite)


def sweep_and_save(sweep: Callable[[], "lp.Run"], out: Path, overwrite: bool, as_json: bool) -> None:
    """The same command can resume until the very end."""
    from layerprobe.studies.sweep.journal import keeping_fits

    with keeping_fits():
        save_and_show(sweep(), out, overwrite, as_json)


def save_and_show(run: "lp.Run", out: Path, overwrite: bool, as_json: bool) -> None:
    run.save(out, overwrite=overwrite)
    show_run(run, as_json)
