"""A cell's full settings, which depend on whether its data gives words or whole texts."""

from functools import lru_cache

from layerprobe.data.corpus import Corpus
from layerprobe.data.reading import read
from layerprobe.data.targets.selection import build_targets, tree_targets
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.grid.study_file import Cell
from layerprobe.results.provenance import WHOLE_INPUTS
from layerprobe.settings.data import ReadSettings, TargetSettings
from layerprobe.settings.sweep import StructureSettings, SweepSettings
from layerprobe.studies.inputs.preparation import read_for

# Left to themselves, cells would each choose their own, and their scores could not be compared.
_SHARED_FOR_WORDS = {"align": "last", "l2": 0.01}
_SHARED_FOR_TEXTS = {"pool": "mean", "l2": 0.1}
_SHARED_FOR_TREES = {"align": "mean"}
_RULE_OPTIONS = {"align": "words and spans", "pool": "whole texts"}


def full_settings(cell: Cell) -> tuple[SweepSettings | StructureSettings, Targets]:
    if cell.study == "structure":
        trees = StructureSettings.of(_SHARED_FOR_TREES | cell.options)
        return trees, tree_targets(data_of(cell, trees), trees.part(TargetSettings))[0]
    settings = SweepSettings.of(cell.options)
    targets = build_targets(data_of(cell, settings), settings.part(TargetSettings))
    is_text = targets.unit in (*WHOLE_INPUTS, "text_pair")
    options = (_SHARED_FOR_TEXTS if is_text else _SHARED_FOR_WORDS) | cell.options
    options.pop("align" if is_text else "pool", None)  # a grid may hold both kinds of row
    if settings.probe != "linear" and "l2" not in cell.options:
        del options["l2"]
    return SweepSettings.of(options), targets


def check_cells(cells: list[Cell]) -> None:
    """Refuse an `align` or `pool` that would name a cell and change nothing."""
    given = {(name, cell.options[name]) for cell in cells for name in _RULE_OPTIONS if name in cell.options}
    if not given:
        return
    seen: dict[tuple, str] = {}
    for cell in cells:
        try:
            settings = full_settings(cell)[0]
        except Exception:  # it fails in its own turn, and might have used either
            given -= {(name, cell.options.get(name)) for name in _RULE_OPTIONS}
            continue
        given -= {(name, getattr(settings, name)) for name in _RULE_OPTIONS if name in cell.options}
        twin = seen.setdefault((cell.model, cell.data, repr(settings)), cell.name)
        if twin != cell.name:
            name = "pool" if settings.pool else "align"
            raise LayerprobeError(
                f"The cells {twin!r} and {cell.name!r} are the same sweep: their rows are "
                f"{_RULE_OPTIONS[name]}, and both get {name} = {getattr(settings, name)!r}. "
                "Remove one, or set align and pool only on the labels that they apply to."
            )
    if given:
        name, value = min(given)
        raise LayerprobeError(
            f"{name} = {value!r} applies to none of its cells: it is for {_RULE_OPTIONS[name]}. "
            f"Remove it, or use {'align' if name == 'pool' else 'pool'}."
        )


def data_of(cell: Cell, settings: SweepSettings | StructureSettings) -> Corpus:
    return read_for(cell.model, _corpus(cell.data, settings.part(ReadSettings)), settings)


def forget_data() -> None:
    """The files may have changed since an earlier study in this process."""
    _corpus.cache_clear()


@lru_cache(maxsize=2)
def _corpus(source: str, settings: ReadSettings) -> Corpus:
    return read(source, settings)
