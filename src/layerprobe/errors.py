"""The one exception that a user's mistake raises, and how its advice is worded for each caller.

A message marks each option that it names, as in "Raise `--max-steps`." or "Add `--probe mlp`.". The same code
serves many commands and Python too, so only the caller knows which of those it takes, and how it spells them.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import compress

_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""  # the user's own text
_OPTION = r"`(?P<flag>--[a-z][a-z0-9-]*)(?: (?P<value>[^`]+))?`"
_PARTS = re.compile(rf"{_QUOTED}|{_OPTION}|(?P<stop>[.?]\s+)")
_LITERAL = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?|'.*'|\".*\"")


@dataclass(frozen=True)
class Caller:
    """A command or a function, with its own spelling of each flag that it takes."""

    spellings: Mapping[str, str]  # such as --no-bos, which a function spells bos=False

    def worded(self, message: str) -> str:
        """The first sentence gives the cause. A later one is left out if this caller could not follow it."""
        sentences, is_possible, done = [""], [True], 0
        for part in _PARTS.finditer(message):
            sentences[-1] += message[done : part.start()] + (self._spelt(part) if part["flag"] else part[0])
            done = part.end()
            if part["flag"] and part["flag"] not in self.spellings and len(sentences) > 1:
                is_possible[-1] = False
            if part["stop"]:
                sentences.append("")
                is_possible.append(True)
        sentences[-1] += message[done:]
        return "".join(compress(sentences, is_possible)).rstrip()

    def _spelt(self, option: re.Match[str]) -> str:
        flag, value = option["flag"], option["value"]
        spelling = self.spellings.get(flag)
        if spelling is None or spelling == flag:
            return " ".join(filter(None, [spelling or flag.removeprefix("--"), value]))
        if value is None:
            return f"`{spelling}`"
        return f"`{spelling}={value}`" if _LITERAL.fullmatch(value) else f'`{spelling}="{value}"`'


class LayerprobeError(ValueError):
    """Bad input or an impossible request. The message names the cause and the fix."""

    caller: Caller | None = None  # set as the error leaves the function or the command that was called

    def __str__(self) -> str:
        message = super().__str__()
        return self.caller.worded(message) if self.caller else message


def flag(name: str) -> str:
    """An option's name as the command line spells it."""
    return "--" + name.replace("_", "-")


def marked(name: str) -> str:
    """An option's name as a message marks it."""
    return f"`{flag(name)}`"


def unmarked(message: str) -> str:
    """With every option as a plain flag, for text that no caller in particular reads."""
    return re.sub(_OPTION, lambda option: option[0].strip("`"), message)


def listing(names: Iterable[object], most: int = 20) -> str:
    """Join names for a message, cutting a long list short."""
    shown = list(map(str, names))
    rest = f", and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest match, with a leading space; empty when nothing is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
