"""Dependency trees, checked before anything relies on them."""

from layerprobe.data.corpus import Text
from layerprobe.errors import LayerprobeError


def checked_heads(text: Text) -> list[int]:
    """Each word's head, counted from 1 with 0 for the root. Anything but one tree is refused."""
    cells = text.word_columns.get("head")
    if not cells or not any(cells):
        raise _refusal(text, "it has no heads", "Use a treebank whose HEAD column is filled in.")
    for word, cell in enumerate(cells, 1):
        if not (cell and cell.isdecimal() and int(cell) <= len(cells)):
            found = f"the head {cell!r}, not a number from 0 to {len(cells)}" if cell else "no head"
            raise _refusal(text, f"word {word} has {found}")
    heads = [int(cell or 0) for cell in cells]
    if heads.count(0) != 1:
        raise _refusal(text, f"it has {heads.count(0)} roots")
    if 0 in (levels := depths(heads)):
        raise _refusal(text, f"the heads above word {levels.index(0) + 1} form a cycle")
    return heads


def dependents(heads: list[int]) -> list[list[int]]:
    """Each word's dependents in order, as places counted from 0."""
    below: list[list[int]] = [[] for _ in heads]
    for word, head in enumerate(heads):
        if head:
            below[head - 1].append(word)
    return below


def depths(heads: list[int]) -> list[int]:
    """The words on the path from the root to each word: 1 for the root, 0 where there is no path."""
    below, levels = dependents(heads), [0] * len(heads)
    reached = [heads.index(0)]
    for word in reached:
        levels[word] = levels[heads[word] - 1] + 1 if heads[word] else 1
        reached.extend(below[word])
    return levels


def _refusal(text: Text, cause: str, fix: str = "Correct its HEAD column, or remove it.") -> LayerprobeError:
    name = f"sentence {text.id!r}" if text.id else "the sentence"
    return LayerprobeError(f"{text.origin}: {name} is not a dependency tree: {cause}. {fix}")
