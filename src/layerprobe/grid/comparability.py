"""What a reader must know before setting one run's score against another's."""

from collections import defaultdict
from collections.abc import Callable

from layerprobe.errors import listing
from layerprobe.grid.pairing import tested_rows
from layerprobe.results.comparison import Compared
from layerprobe.results.result import Result

Reader = Callable[[Result], object]  # gives None where the matter has no effect on a run


def _option(name: str, where: Reader = lambda _: True, unset: str | None = None) -> Reader:
    def read(result: Result) -> object:
        value = result.method.settings.get(name) if where(result) else None
        if isinstance(value, list):
            return " and ".join(map(str, value))
        return unset if value is None and where(result) else value

    return read


def _probe(result: Result) -> object:
    """An estimator goes by its parameters too."""
    stated = result.method.settings.get("probe")
    return stated if isinstance(stated, str) and "(" in stated else result.method.probe


def _parts_read(result: Result) -> object:
    parts = dict.fromkeys(entry.site for entry in result.layers)
    return " and ".join(parts) if result.ordered else None


def _offsets(result: Result) -> object:
    offsets = sorted({entry.offset for entry in result.layers})
    return " and ".join(map(str, offsets)) if result.ordered else None


_MUST_AGREE: dict[str, Reader] = {
    "the release of layerprobe that made them": lambda result: result.method.versions.get("layerprobe"),
    "the part of each layer that is read": _parts_read,
    "the offsets that the best site is chosen from": _offsets,
    "masking of the target word": lambda result: (
        bool(result.method.settings.get("mask")) if result.alignment else None
    ),
    "the number of folds": lambda result: result.method.folds or "one split",
    "alignment or pooling": lambda result: result.method.rule,
    "the penalty": lambda result: result.method.l2,
    "the probe": _probe,
    "the probe's rank": _option("rank", unset="full"),
    "the MLP's hidden widths": _option("hidden", lambda result: result.method.probe == "mlp"),
    "dropout": _option("dropout", lambda result: result.method.probe == "mlp"),
    "the rolling window": _option("window", lambda result: result.method.rule == "rolling"),
    "the covariance correction": _option("covariance", lambda result: result.method.probe == "mean"),
    "epochs": _option("epochs", lambda result: result.method.study == "structure", unset="default"),
    "the metric": lambda result: result.metric,
    "control labels": _option("control_labels"),
    "the control key": lambda result: result.method.control_key,
    "the handling of long texts": _option(
        "long", lambda result: result.alignment and result.alignment.long_texts
    ),
    "use of the chat template": lambda result: result.data.conversations if result.alignment else None,
    "the pooled turn": _option("role", lambda result: result.data.conversations, unset="last"),
    "pooling of a turn's closing token": _option("end_of_turn", lambda result: result.data.conversations),
    "a leading BOS token": lambda result: result.method.bos if result.model.causal else None,
    "precision": lambda result: result.model.dtype,
    "the precision of stored states": _option("store_dtype"),
    "the width of the states, and so the probe's capacity": lambda result: result.model.width,
}


def comparison_warnings(runs: list[Compared]) -> list[str]:
    """How the runs differ; then their own warnings, each once, after the runs that it concerns."""
    concerned = defaultdict(list)
    for run in runs:
        for warning in run.result.warnings:
            concerned[warning].append(run.name)
    own = [
        f"{'Every run' if len(names) == len(runs) > 1 else listing(names, len(names))}: {warning}"
        for warning, names in concerned.items()
    ]
    return _mismatches([run.result for run in runs]) + own


def _mismatches(results: list[Result]) -> list[str]:
    warnings = []
    for what, read in _MUST_AGREE.items():
        values = [value for value in dict.fromkeys(map(read, results)) if value is not None]
        if len(values) > 1:
            warnings.append(
                f"The runs differ in {what} ({listing(values)}), which alone can move their scores."
            )
    if {True, False} <= {result.model.causal for result in results}:
        warnings.append(
            "Causal and bidirectional models are mixed. A causal model cannot see to the right of a word, "
            "so a lower score may reflect its input and not what it has learnt."
        )
    for label in dict.fromkeys(result.method.label for result in results):
        same = [result for result in results if result.method.label == label]
        if len(set(map(tested_rows, same))) > 1:
            warnings.append(
                f"The runs on {label} do not all share their test rows; only those that do are paired."
            )
        elif len({result.data.fingerprint for result in same}) > 1:
            warnings.append(f"The runs on {label} share their test rows, but were trained on different ones.")
    return warnings
