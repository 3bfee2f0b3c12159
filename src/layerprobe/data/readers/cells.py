"""A line of a file cut into cells, before it is known what the cells mean."""

from collections import Counter

NumberedCells = tuple[int, list[str]]
"""A line's number, from 1, and its cells."""


def usual_width(lines: list[NumberedCells]) -> int:
    """The commonest number of cells; the larger on a tie."""
    widths = Counter(len(cells) for _, cells in lines)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def without_padding(cells: list[str]) -> list[str]:
    """The cells up to the last one that is filled."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
