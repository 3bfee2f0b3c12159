"""The columns of a treebank that does not declare them."""

from collections import Counter

from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import positions

STANDARD = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_SAMPLE_CHARACTERS = 100_000


def undeclared_columns(content: str, name: str, reading_log: ReadingLog) -> tuple[str, ...]:
    """The standard ten, unless the lines agree on another number. Then the rest go by position."""
    lines = map(str.strip, content[:_SAMPLE_CHARACTERS].split("\n"))
    rows = [line.split("\t") for line in lines if line and not line.startswith("#")]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    if width == len(STANDARD) or width < 3 or count <= max(1, 0.75 * len(rows)):
        return STANDARD
    heads = {cells[STANDARD.index("HEAD")] for cells in rows if len(cells) == width > len(STANDARD)} - {"_"}
    known = STANDARD if "0" in heads and all(map(str.isdecimal, heads)) else STANDARD[:2]
    reading_log.warnings.append(
        f"{name} has {width} columns and no `# global.columns` line to name them. "
        f"They were read as {' '.join(known)}, and the rest go by position."
    )
    return (*known, *positions(width)[len(known) :])
