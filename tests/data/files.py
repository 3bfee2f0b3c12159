"""Writing a small file and reading it back."""

from pathlib import Path

import layerprobe as lp

CASES = Path(__file__).parents[1] / "fixtures" / "cases"


def load(path, content=None, **options):
    """Read `path`, after writing `content` to it if there is any."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return lp.read(path, **options)


def labelled(corpus, column="label"):
    return list(zip(corpus.per_text("text"), corpus.per_text(column), strict=True))


def sentences(corpus):
    return [text.text for text in corpus.texts]
