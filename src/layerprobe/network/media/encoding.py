"""Which positions of a file or a tensor become its rows: CLS, the patches, the real frames, or each on its own."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.file import MediaFile
from layerprobe.network.batches import FileIds
from layerprobe.network.media.audio import AudioModel
from layerprobe.network.media.model import MediaModel
from layerprobe.network.network import Network
from layerprobe.network.text.alignment import Encoded, Encoding
from layerprobe.network.text.model import TextModel
from layerprobe.passage import Passage
from layerprobe.results.provenance import LONG_TEXT_FATES, Alignment
from layerprobe.settings.model import ModelSettings


def encode_files(model: MediaModel, files: Sequence[MediaFile], settings: ModelSettings) -> Encoding:
    """A file is one span, whose pieces are its patches or its frames."""
    _refuse_text_options(model.medium, settings)
    rule = _choose_rule(model, settings)
    positions = cache(lambda length: list(range(model.lead, length)))  # files of one length share a list
    encoded, long_files = [], 0
    for file in files:
        length = _checked_length(model, file)
        if model.max_tokens and length > model.max_tokens:
            long_files += 1
            length = _shortened(model, file, settings.long)
        pieces = positions(length)
        pooled = [0] if rule == "first" else pieces
        encoded.append(Encoded(FileIds(file, length), model.lead, 0, [pieces], [pooled]))
    return _encoding(encoded, rule, "Clips", long_files, settings.long)


def encode_tensors(
    model: Network, passages: Sequence[Passage], by_position: bool, settings: ModelSettings
) -> Encoding:
    """An input is one span of all its positions, or has a span for each. Token ids are read exactly as given."""
    _refuse_text_options("input", settings)
    files = [passage.file for passage in passages if passage.file]
    if isinstance(model, TextModel):
        sequences = [_token_ids(model, file) for file in files]
    else:
        model.examine([file.values for file in files])
        sequences = [FileIds(file, model.length(file)) for file in files]
    rule = _tensor_rule(model, by_position, settings)
    spans_of = cache(partial(_spans, by_position, rule))  # inputs of one length share their lists
    encoded, long_inputs = [], 0
    for passage, ids in zip(passages, sequences, strict=True):
        length = len(ids)
        if by_position and (len(passage.spans) != length or model.layout.holds_maps):
            raise _mismatch(model, passage, length)
        if model.max_tokens and length > model.max_tokens:
            long_inputs += 1
            ids = _within_limit(model, passage, ids, settings.long)
        encoded.append(Encoded(ids, 0, 0, *spans_of(length, len(ids))))
    return _encoding(encoded, rule, "Inputs", long_inputs, settings.long)


def position_counts(model: Network, files: Sequence[MediaFile]) -> list[int]:
    """How many positions each of these inputs has, at the first layer."""
    if isinstance(model, TextModel):
        return [len(_token_ids(model, file)) for file in files]
    model.examine([file.values for file in files])
    return [model.positions_by_layer(file.values.shape)[model.layers[0]] for file in files]


def _spans(by_position: bool, rule: str, length: int, kept: int) -> tuple[list[list[int]], list[list[int]]]:
    """The positions of each span, and those that the rule uses, of an input that was cut from `length` to `kept`."""
    if by_position:
        singles = [[position] if position < kept else [] for position in range(length)]
        return singles, singles
    every = list(range(kept))
    return [every], [{"first": every[:1], "last": every[-1:]}.get(rule, every)]


def _token_ids(model: TextModel, file: MediaFile) -> list[int]:
    if not file.is_ids:
        raise LayerprobeError(
            f"{file.path} is not a list of token ids, which {model.name} reads. To give a module any other "
            "tensor, wrap it in layerprobe.Network."
        )
    if len(strays := file.values[(file.values < 0) | (file.values >= model.vocabulary)]):
        raise LayerprobeError(
            f"{file.path} holds the id {strays[0]}, and those of {model.name} run from 0 to {model.vocabulary - 1}."
        )
    return file.values.tolist()


def _tensor_rule(model: Network, by_position: bool, settings: ModelSettings) -> str:
    if by_position and settings.pool:
        raise LayerprobeError("`--pool` is for whole inputs, and these rows are positions. Leave it out.")
    if model.layout.holds_maps and settings.pool not in (None, "mean"):
        raise LayerprobeError(
            f"The layers of {model.name} differ in their positions, so each is read as its mean. Leave out "
            "`--pool`, or name only layers that have the same positions."
        )
    if settings.pool == "first" and model.layout.causal:
        raise LayerprobeError(
            f"`--pool first` cannot work on {model.name}: in a causal model the first token has seen nothing "
            "of the input. Use `--pool last` or mean."
        )
    return "last" if by_position else settings.pool or "mean"


def _mismatch(model: Network, passage: Passage, length: int) -> LayerprobeError:
    assert passage.file
    found = f"it has {length:,} tokens"
    if not isinstance(model, TextModel):
        counts = model.positions_by_layer(passage.file.values.shape)
        found = f"the layers have {listing(f'{count:,} ({name})' for name, count in counts.items())}"
    return LayerprobeError(
        f"{passage.origin} has values for {len(passage.spans):,} positions, and {found}. Name layers that "
        "have the same positions, and give a value for each, with -100 where there is none. Or read whole inputs."
    )


def _within_limit(model: Network, passage: Passage, ids: list[int], policy: str) -> list[int]:
    if policy == "refuse":
        raise LayerprobeError(
            f"{passage.origin} has {len(ids):,} tokens, and {model.name} takes at most {model.max_tokens:,}. "
            "Choose `--long truncate` or drop."
        )
    return ids[: model.max_tokens] if policy == "truncate" else []


def _encoding(encoded: list[Encoded], rule: str, noun: str, long_count: int, policy: str) -> Encoding:
    cut = np.array([not pieces for passage in encoded for pieces in passage.pieces])
    summary = Alignment(
        rule=rule,
        texts=len(encoded),
        words=len(cut),
        pieces=sum(len(passage.ids) for passage in encoded),
        long_texts=long_count,
        cut=int(cut.sum()),
        **dict.fromkeys(("split", "shared", "unknown", "vanished"), 0),
    )
    warnings = []
    if long_count:
        warnings.append(
            f"{noun} longer than the model allows were {LONG_TEXT_FATES[policy]}: {long_count:,}."
        )
    return Encoding(encoded, rule, False, cut, summary, tuple(warnings))


def _refuse_text_options(medium: str, settings: ModelSettings) -> None:
    asked = {
        "`--align`": settings.align,
        "`--end-of-turn`": settings.end_of_turn,
        "`--no-bos`": not settings.bos,
        "`--long window`": settings.long == "window",
    }
    if given := [option for option, is_given in asked.items() if is_given]:
        raise LayerprobeError(f"{listing(given)} is for texts, and these rows are {medium}s. Leave it out.")


def _choose_rule(model: MediaModel, settings: ModelSettings) -> str:
    if model.layout.holds_maps:
        offered = {"mean": "the mean over space"}
    elif model.lead:
        offered = {"mean": "the mean of the patches", "max": "their maximum", "first": "the CLS token"}
    else:
        offered = {"mean": "the mean of the frames", "max": "their maximum"}
    rule = settings.pool or "mean"
    if rule not in offered:
        choices = " or ".join(f"`--pool {name}` for {meaning}" for name, meaning in offered.items())
        raise LayerprobeError(f"`--pool {rule}` does not apply to {model.name}. Use {choices}.")
    return rule


def _checked_length(model: MediaModel, file: MediaFile) -> int:
    if length := model.length(file):
        return length
    raise LayerprobeError(
        f"{file.path} lasts {1000 * file.seconds:.0f} ms, too short for one frame of {model.name}. Remove it."
    )


def _shortened(model: MediaModel, file: MediaFile, policy: str) -> int:
    assert isinstance(model, AudioModel) and model.max_tokens
    if policy == "refuse":
        raise LayerprobeError(
            f"{file.path} lasts {file.seconds:.1f} seconds, and {model.name} takes at most "
            f"{model.most_seconds:g}. Cut it into clips, or choose `--long truncate` or drop."
        )
    return model.max_tokens if policy == "truncate" else 0
