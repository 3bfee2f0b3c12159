"""A few test texts with their predictions, for a reader to look at."""

from layerprobe.results.record import Record


class ExampleRow(Record):
    start: int
    end: int
    gold: str
    predicted: list[str]  # one for each entry of Result.layers


class Example(Record):
    text: str
    rows: list[ExampleRow]
    thumbnail: str | None = None  # of an image, or of a clip's spectrogram: a JPEG in base64


class TreeExample(Record):
    """Edges are undirected pairs of indices into `words`; punctuation has none."""

    words: list[str]
    gold: list[tuple[int, int]]
    predicted: list[list[tuple[int, int]]]  # one tree for each entry of Result.layers
