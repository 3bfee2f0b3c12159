"""What a name such as DATA, `--dev` or `--test` stands for on disk."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from layerprobe.data.readers.guess.file_format import format_by_name
from layerprobe.data.readers.treebanks import UD_RELEASE, treebank_folder
from layerprobe.errors import LayerprobeError, suggestion
from layerprobe.media.file import medium_of

SAMPLE = "sample:"


@dataclass(frozen=True)
class Location:
    """A file or folder, with a `source` that finds it again from any working folder."""

    path: Path
    source: str
    name: str


def locate(given: str | os.PathLike[str]) -> Location:
    """Find a path, the bundled sample or a `ud:` treebank."""
    source = os.fspath(given)
    if source == SAMPLE:
        return Location(Path(__file__).parents[1] / "sample.conllu", SAMPLE, "sample")
    if source.startswith("ud:"):
        folder = treebank_folder(source.removeprefix("ud:"))
        return Location(folder, source, f"{folder.name} {UD_RELEASE}")
    if not source.strip():
        raise LayerprobeError("The name of the data is empty. Give a file or a folder.")
    if "://" in source:
        raise LayerprobeError(f"{source} is an address. Download the file and give its path.")
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 - Path's raises on an unknown user
    if not os.path.exists(path):  # noqa: PTH110 - Path's raises on a name that is too long
        neighbours = (near.name for near in path.parent.glob("*")) if len(source) < 255 else ()
        raise LayerprobeError(f"No such file or folder: {source[:255]}.{suggestion(path.name, neighbours)}")
    if ".." in path.parts:  # a link's own name is kept, since it tells the format and the split
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return Location(path, str(path), path.name)


def names_a_file(text: str) -> bool:
    """Whether a string may be the name of data, present or missing. A bare word is not, whatever is on disk."""
    if "\n" in text or not re.search(r"\w[./\\]|[./\\]\w", text):
        return False
    has_suffix = text.lower().endswith((".txt", ".gz")) or format_by_name(Path(text)) or medium_of(text)
    return bool(has_suffix) or os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
