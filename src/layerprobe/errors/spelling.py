"""Messages are written with flags. Outside the command line, they are read with keywords."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from layerprobe.errors.known_flags import SWITCHES, VALUED

_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`)(?!\w)"""
_WORD_END = r"(?=[.,;:)?]*(?:\s|$))"
# What is in quotes is the user's own, or a command to copy, so it is matched first and left alone.
_QUOTED_OR_FLAG = re.compile(rf"{_QUOTED}|(?<![^\s(])--(?P<flag>[a-z][a-z0-9-]*){_WORD_END}")
_NEXT_WORD = re.compile(rf" ({_QUOTED}|\S+?){_WORD_END}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")
_PLAINLY_A_VALUE = re.compile(r"auto|none|space|cpu|[A-Z]{2,}|\S+,\S+|\S+=\S+|-?\d[\d,.-]*")
_PATH_START = re.compile(r"[/\\]\S*[^\s.,;:)] $")
_PATH_END = re.compile(r" \S*([/\\]|\.[A-Za-z])")

_is_command_line = False  # not a context variable, since threads must see it too


class Flag(str):
    """One of our flags, as opposed to a user's text that looks like one."""


@contextmanager
def on_command_line() -> Iterator[None]:
    """Within the block, messages keep their flags."""
    global _is_command_line
    before, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = before


def for_reader(message: str, renamed: Mapping[str, str]) -> str:
    return message if _is_command_line else with_keywords(message, renamed)


def with_keywords(message: str, renamed: Mapping[str, str] | None = None) -> str:
    """`--max-steps` as `max_steps`, `--no-bos` as `bos=False`, and `--probe mlp` as `probe="mlp"`.

    `renamed` holds the keywords that are not spelt like their flag.
    """
    parts, done = [], 0
    for found in _QUOTED_OR_FLAG.finditer(message):
        if not found["flag"] or _is_within_path(found):
            continue
        name = found["flag"].replace("-", "_")
        if name in SWITCHES:
            keyword, end = f"{name}=True", found.end()
        elif name.removeprefix("no_") in SWITCHES:
            keyword, end = f"{name.removeprefix('no_')}=False", found.end()
        elif name in VALUED:
            value, end = _value_after(found, VALUED[name])
            keyword = (renamed or {}).get(name, name) + value
        else:
            continue
        parts += [message[done : found.start()], f"`{keyword}`"]
        done = end
    return "".join([*parts, message[done:]])


def _is_within_path(flag: re.Match[str]) -> bool:
    """A file's name may hold spaces, and so something that looks like a flag."""
    before = flag.string[max(0, flag.start() - 300) : flag.start()]
    return bool(_PATH_START.search(before) or _PATH_END.match(flag.string, flag.end()))


def _value_after(flag: re.Match[str], choices: tuple[str, ...]) -> tuple[str, int]:
    """`=value` and where it ends, if the next word is the flag's value and not the rest of the sentence."""
    if following := _NEXT_WORD.match(flag.string, flag.end()):
        word = following[1]
        if word[0] in "'\"" or _NUMBER.fullmatch(word):
            return f"={word}", following.end()
        is_example = flag.string.endswith("such as ", 0, flag.start())
        if word in choices or is_example or _PLAINLY_A_VALUE.fullmatch(word):
            return f'="{word}"', following.end()
    return "", flag.end()
