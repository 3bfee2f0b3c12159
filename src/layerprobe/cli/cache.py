"""Looking into the store of hidden states, and emptying it."""

from dataclasses import asdict
from datetime import datetime

import typer

from layerprobe.cli.options import AsJson
from layerprobe.cli.output import show, show_json, show_line
from layerprobe.folders import rescue_folder, size_text

app = typer.Typer(no_args_is_help=True, help="List or clear the stored hidden states.")


@app.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """List the entries, least recently used first."""
    from rich.table import Table

    from layerprobe.report.kit.terminal import plain
    from layerprobe.states import store

    entries = store.list_entries()
    if as_json:
        show_json([asdict(entry) for entry in entries])
        return
    table = Table("model", "data", "size", "last used", box=None, pad_edge=False)
    for entry in entries:
        used = "in use" if entry.in_use else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        table.add_row(plain(entry.model), plain(entry.data), size_text(entry.bytes), used)
    if entries:
        show(table)
    total = size_text(sum(entry.bytes for entry in entries))
    show_line(f"{total} of {size_text(store.size_limit())} in {store.store_folder()}")
    if kept := len(list(rescue_folder().glob("*/results.json"))):
        show_line(f"Runs that were kept after a failed save: {kept}, in {rescue_folder()}")


@app.command()
def clear() -> None:
    """Remove every entry that no running command is using."""
    from layerprobe.states import store

    removed, kept = store.clear()
    freed = size_text(sum(entry.bytes for entry in removed))
    show_line(f"Entries removed: {len(removed)} ({freed}). In use and kept: {len(kept)}.")
