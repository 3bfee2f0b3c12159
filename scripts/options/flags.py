"""The flags that have a keyword in Python, for the wording of errors."""

from layerprobe.settings.describing import choices, is_switch
from scripts.options.functions import SETTINGS, explicit_parameters

_HEADER = (
    '"""The flags that are keywords too. `make options` writes this file from the settings classes."""\n'
)
# Those that belong to no settings class, or to a method of Run.
_OTHER_SWITCHES = {"overwrite", "dry_run", "allow_other_model"}
_OF_METHODS = {"layer", "head", "offset"}


def known_flags() -> str:
    switches = set(_OTHER_SWITCHES)
    valued: dict[str, set[str]] = {name: set() for name in _OF_METHODS.union(*explicit_parameters().values())}
    for settings in SETTINGS.values():
        for name, field in settings.options().items():
            if is_switch(field):
                switches.add(name)
            else:
                valued.setdefault(name, set()).update(filter(str.isidentifier, choices(field)))
    words = {name: tuple(sorted(valued[name])) for name in sorted(valued.keys() - switches)}
    return (
        f"{_HEADER}\nSWITCHES = {{{', '.join(map(repr, sorted(switches)))}}}\n"
        f"# Each with the words that it takes, if it takes only those.\n"
        f"VALUED: dict[str, tuple[str, ...]] = {words!r}\n"
    )
