"""What an erasure's damage is measured by. Each is set up before the slow work, so that a mistake shows at once."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from layerprobe.data.readers.minimal_pairs import MinimalPair, read_pairs
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.errors import LayerprobeError, listing
from layerprobe.folders import file_name
from layerprobe.interventions.erase import behaviour
from layerprobe.interventions.erase.behaviour import Behaviour, Metric
from layerprobe.interventions.erase.pairs import pair_contests
from layerprobe.interventions.measures import LOSS
from layerprobe.interventions.samples import LabelledText, reads_cls
from layerprobe.models.edit import Intervention
from layerprobe.models.heads import head_of
from layerprobe.models.places import Positions
from layerprobe.progress import log
from layerprobe.results.interventions import rounded_base
from layerprobe.seeds import generator, stable_hash
from layerprobe.settings.reuse import EraseSettings
from layerprobe.studies.inputs.preparation import Prepared

Interventions = Mapping[Any, Intervention]

_MOST_SLICES = 100


class Yardstick:
    """The model's own loss on held-out text."""

    offered_positions: ClassVar[tuple[str, ...]] = ("labelled", "all")  # the default is first
    described: ClassVar[str] = "the model's own loss"
    pairs_name: str | None = None

    def __init__(self, prepared: Prepared, settings: EraseSettings) -> None:
        self.prepared, self.settings = prepared, settings
        self.positions = settings.positions or self.offered_positions[0]
        if self.positions not in self.offered_positions:
            raise LayerprobeError(
                f"`--positions {self.positions}` does not apply to {self.described}. "
                f"Choose from {listing(self.offered_positions)}."
            )

    @property
    def needs_masks(self) -> bool:
        """Whether the model will be measured on masked text."""
        return head_of(self.prepared.model) == "masked_token"

    def measure(self, interventions: Interventions, test_texts: Iterator[LabelledText]) -> Behaviour:
        return behaviour.own_behaviour(
            self.prepared.model,
            self.prepared.targets,
            test_texts,
            interventions,
            tokens=self.settings.measure_tokens,
            positions=self.positions,
            by=self.settings.by,
        )

    def id_suffix(self, measured: Behaviour) -> str:
        """Keeps its entries from replacing those of another yardstick."""
        return "" if self.positions == self.offered_positions[0] else f"-{self.positions}"


class PairMargins(Yardstick):
    """The margin of the good side over the bad in minimal pairs."""

    offered_positions = ("all", "prompt", "last")
    described = "`--on`"

    def __init__(self, prepared: Prepared, settings: EraseSettings) -> None:
        super().__init__(prepared, settings)
        reading_log = ReadingLog()
        self.pairs_name, pairs = read_pairs(settings.on, settings, reading_log)
        for note in reading_log.worded_notes():
            log.info("%s", note)
        left_out = [f"Left out: {count:,} ({why})." for why, count in reading_log.dropped.items()]
        for warning in left_out + reading_log.warnings:
            log.warning("%s", warning)
        self.pairs = _sample(pairs, settings)
        for column in settings.by:
            if (count := len({pair.slices[column] for pair in self.pairs})) > _MOST_SLICES:
                raise LayerprobeError(
                    f"`--by {column}` has {count:,} values. Choose a column with at most {_MOST_SLICES}."
                )
        model = prepared.text_model
        self.contests = pair_contests(
            replace(model, special_tokens=settings.special_tokens or model.special_tokens),
            self.pairs,
            self.positions,
            bos=prepared.encoding.has_bos,
            edits_cls=reads_cls(prepared.model, prepared.targets),
        )

    def measure(self, interventions: Interventions, test_texts: Iterator[LabelledText]) -> Behaviour:
        return behaviour.pair_behaviour(self.prepared.text_model, self.pairs, self.contests, interventions)

    def id_suffix(self, measured: Behaviour) -> str:
        content = stable_hash(repr([(pair.continued, pair.sentences) for pair in self.pairs])) % 16**6
        name = file_name(str(self.pairs_name).partition(".")[0])
        return f"-on-{name}-{content:06x}{super().id_suffix(measured)}"


class UsersMetric(Yardstick):
    """A function that calls the model itself. Its texts have no labels that we know of."""

    offered_positions = ("all", "prompt", "last")
    described = "a metric of your own"

    def __init__(self, prepared: Prepared, settings: EraseSettings, metric: Metric) -> None:
        super().__init__(prepared, settings)
        self.metric = metric
        behaviour.metric_values(prepared.text_model, metric)

    @property
    def needs_masks(self) -> bool:
        return False

    def measure(self, interventions: Interventions, test_texts: Iterator[LabelledText]) -> Behaviour:
        model = self.prepared.text_model
        positions = Positions(self.positions, spares_first=not reads_cls(model, self.prepared.targets))
        return behaviour.user_behaviour(model, self.metric, interventions, positions)

    def id_suffix(self, measured: Behaviour) -> str:
        base = stable_hash(rounded_base(measured.values.base[:, LOSS].mean())) % 16**4  # names may repeat
        return f"-{file_name(measured.metric)}-{base:04x}{super().id_suffix(measured)}"


def yardstick_for(prepared: Prepared, settings: EraseSettings, metric: Metric | None) -> Yardstick:
    if metric:
        return UsersMetric(prepared, settings, metric)
    return Yardstick(prepared, settings) if settings.on is None else PairMargins(prepared, settings)


def _sample(pairs: list[MinimalPair], settings: EraseSettings) -> list[MinimalPair]:
    chosen = generator(settings.seed, "pairs").permutation(len(pairs))[: settings.limit]
    return [pairs[index] for index in np.sort(chosen)]
