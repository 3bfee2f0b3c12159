"""Which column says whether a row is train, dev or test."""

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.split_names import meanings_in, mostly_splits
from layerprobe.data.readers.table import Table, name_key


def obvious_split_column(table: Table) -> str | None:
    """A column named like a split; with no header, any column of split names."""
    if certain := table.named(*names.SPLIT, "istest"):
        return next((column for column in certain if table.sample(column)), None)
    for column in table.named(*names.MAYBE_SPLIT) if table.has_header else table.columns:
        if len(table.columns) > 1 and not table.holds_lists(column):
            values = table.sample(column)
            if values and (name_key(column) == "istrain" or mostly_splits(values)):
                return column
    return None


def possible_split_columns(table: Table) -> list[str]:
    """The columns that would divide the rows if --split named them, whatever they are called."""
    found = []
    for column in table.columns:
        meanings = meanings_in(column)
        values = [cell.lower() for cell in table.sample(column) if isinstance(cell, str)]
        if 2 * sum(value in meanings for value in values) <= len(values):
            continue
        written = {str(row.cells[column]).strip().lower() for row in table.rows}
        if len({meanings[value] for value in written if value in meanings}) > 1:
            found.append(column)
    return found
