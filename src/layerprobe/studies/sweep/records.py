"""Writing down what a study ran on."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from os import PathLike
from typing import Any

import numpy as np
import xxhash

from layerprobe.data.corpus import Corpus
from layerprobe.data.splits.folds import Fold
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import flag
from layerprobe.evidence.bootstrap import RESAMPLES, Resampler
from layerprobe.results.provenance import LEAKED, Counts, DataRecord, Method
from layerprobe.settings.base import Settings, is_repeatable
from layerprobe.studies.sweep.experiment import Subject

_LIBRARIES = ("layerprobe", "torch", "transformers", "tokenizers", "numpy", "scikit-learn")


def method_record(
    subject: Subject, targets: Targets, settings: Settings, resampler: Resampler, **fields: Any
) -> Method:
    options = settings.model_dump(mode="json")
    if subject.corpus:  # it may have been read earlier, with options of its own
        options |= subject.corpus.settings.model_dump(mode="json")
    return Method(
        unit=targets.unit,
        rule=subject.alignment.rule if subject.alignment else None,
        bos=subject.bos,
        seed=options["seed"],
        control_key=targets.key_name,
        resamples=RESAMPLES,
        resample_unit=resampler.unit_name,
        resample_count=resampler.count,
        settings=options,
        versions=library_versions(),
        command=subject.command,
        **fields,
    )


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def command_line(study: str, model_name: str, data: Any, corpus: Corpus, settings: Settings) -> str:
    """The command that gives this result, whether or not it came from the command line."""
    source = str(data) if isinstance(data, str | PathLike) else corpus.source or "DATA"
    given = corpus.settings.model_dump(exclude_defaults=True) | settings.model_dump(exclude_defaults=True)
    return shell_command([study, model_name, source], given, settings)


def shell_command(arguments: list[str], given: Mapping[str, Any], settings: Settings) -> str:
    """`given` holds options of `settings`, which become flags."""
    words = ["layerprobe", *arguments]
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif is_repeatable(type(settings).model_fields[name]):
            words += [word for item in value for word in (flag(name), item)]
        else:
            words += [flag(name), ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    return shlex.join([*words, "`--out`", "RUN"])


def row_texts(targets: Targets, rows: np.ndarray) -> list[str]:
    """The word, span or text of each row; both, for a pair."""
    if not targets.passages:
        return [""] * len(rows)
    places = targets.span_owners()[targets.spans[rows]].tolist()
    passages = targets.passages
    return [" | ".join(passages[p].text[slice(*passages[p].spans[s])] for p, s in row) for row in places]


def data_fingerprint(targets: Targets, rows: np.ndarray | None = None) -> str:
    """Covers the texts, spans, labels and split of the rows; all of them by default."""
    rows = np.arange(len(targets)) if rows is None else rows
    parts: list[Any] = [targets.labels[rows].tolist(), targets.split[rows].tolist()]
    if targets.passages:
        places = targets.span_owners()[targets.spans[rows]].reshape(-1, 2)
        used = [targets.passages[index] for index in np.unique(places[:, 0])]
        parts += [
            places[:, 1].tolist(),
            [(p.text, p.spans, [m.whole_text for m in p.messages]) for p in used],
        ]
        parts += [p.file.digest for p in used if p.file]
    else:
        parts.append(rows.tolist())
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def data_record(
    subject: Subject, targets: Targets, folds: Sequence[Fold], saved_fold: int, **fields: Any
) -> DataRecord:
    """`targets` have the saved fold's split, and `folds` hold the rows that counted."""
    corpus, saved = subject.corpus, folds[saved_fold]
    tested = np.sort(np.concatenate([fold.test for fold in folds]))
    used = len(tested) if len(folds) > 1 else len(saved.train) + len(saved.dev) + len(tested)
    dropped = Counter(targets.dropped) + Counter({LEAKED: len(targets) - used})
    as_test = replace(targets, split=np.full(len(targets), "test", dtype=object))
    return DataRecord(
        name=subject.data_name,
        source=corpus.source if corpus else None,
        fingerprint=data_fingerprint(targets),
        test_fingerprint=data_fingerprint(as_test, tested),
        counts=Counts(train=len(saved.train), dev=len(saved.dev), test=len(saved.test)),
        split_unit=targets.split_unit,
        split_text=targets.split_text,
        overlap=targets.overlap if corpus else None,
        group_overlap=targets.group_overlap,
        dropped=dropped.total(),
        dropped_reasons=dict(dropped),
        outputs=list(targets.outputs),
        roles=sorted({p.messages[p.turn].role for p in targets.passages if p.messages}),
        conversations=any(passage.messages for passage in targets.passages),
        **fields,
    )
