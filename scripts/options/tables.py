"""The manual's tables of options."""

import textwrap

from pydantic.fields import FieldInfo

from layerprobe.errors import flag, unmarked
from layerprobe.settings.describing import choices, default_text, grouped, spellings
from scripts.options.functions import SETTINGS

_START = "<!-- From here to the next comment, `make options` writes the page from the settings classes. -->"
_END = "<!-- End of the generated part. -->"


def with_tables(page: str) -> str:
    """The options of `sweep` by heading, then how each other command differs."""
    sections = [
        f"### {heading}\n\n{_table(fields)}"
        for heading, fields in grouped(SETTINGS["sweep"], common_first=False).items()
    ]
    sections += [_command_section(name) for name in SETTINGS if name not in ("read", "sweep")]
    before, after = page[: page.index(_START)], page[page.index(_END) :]
    return "\n\n".join([before + _START, *sections, after])


def _command_section(function: str) -> str:
    of_sweep, options = SETTINGS["sweep"].options(), SETTINGS[function].options()
    shared = [
        name
        for name in options
        if name in of_sweep and _row(name, options[name]) == _row(name, of_sweep[name])
    ]
    own = {name: field for name, field in options.items() if name not in shared}
    lacking = [name for name in of_sweep if name not in options]
    if len(lacking) < len(shared):
        sentence = f"It takes the options of `sweep`, except {_flags(lacking)}."
    else:
        sentence = f"Of the options of `sweep`, it takes {_flags(shared)}."
    parts = [f"### {function.replace('_', '-')}", textwrap.fill(sentence, 120, break_on_hyphens=False)]
    return "\n\n".join([*parts, _table(own)] if own else parts)


def _flags(names: list[str]) -> str:
    *others, last = (f"`{flag(name)}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _table(fields: dict[str, FieldInfo]) -> str:
    rows = [_row(name, field) for name, field in fields.items()]
    return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows])


def _row(name: str, field: FieldInfo) -> str:
    words = "|".join(choices(field))
    flags = ", ".join(f"`{f'{spelling} {words}'.strip()}`" for spelling in spellings(name, field))
    default = "on" if field.default is True else "required" if field.is_required() else default_text(field)
    cells = (flags, default, unmarked(field.description or ""))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
