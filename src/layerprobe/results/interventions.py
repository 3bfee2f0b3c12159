"""What erasure and steering measured."""

from typing import Any, Literal

from layerprobe.results.record import Estimate, Record

ErasureMethod = Literal["leace", "inlp", "mean"]
DirectionKind = Literal["probe", "mean_difference"]


class ClassDamage(Record):
    """The effect on predictions made at positions of one class."""

    name: str
    rows: int
    increase: Estimate
    random_increase: float
    control_increase: float
    accuracy_change: float | None
    kl: float | None


def rounded_base(base: float) -> str:
    """Tells apart two of a user's metrics that share a name, without being moved by rounding noise."""
    return f"{base:.4g}"


class Erasure(Record):
    """One edit beside its two controls. Entries of one command share `settings`."""

    id: str
    settings: dict[str, Any]
    layers: list[int]  # one layer, or all the scrubbed ones
    scrub: bool
    method: ErasureMethod
    rank: int  # for a scrub, this and the probe scores are those of the layer where most survives
    rounds: list[float] = []  # INLP: a fresh probe's dev score before each round, and after the last
    probe_before: float  # a fresh probe, trained and scored on disjoint rows that the eraser never saw
    probe_after: float
    probe_after_pooled: float | None = None  # words and spans: the same on pooled pieces, not on each piece
    probe_chance: float
    surviving_share: float | None  # of the probe's lead over chance
    metric: str  # next_token_loss, masked_token_loss, task_loss, or the name of the user's function
    base: float
    increase: Estimate
    random_increase: Estimate
    control_increase: Estimate
    over_random: Estimate  # widened for the spread of single draws
    over_control: Estimate
    uncorrected_p: float | None = None  # one-sided: the weakest of the increase and its two leads
    p_value: float | None  # Holm-corrected over all of the run's erasures
    beats_controls: bool
    base_accuracy: float | None  # top-1; this and the next two are None for a user's metric
    accuracy_change: Estimate | None
    kl: Estimate | None  # nats, from the unedited model
    random_accuracy_change: Estimate | None = None
    control_accuracy_change: Estimate | None = None
    random_kl: Estimate | None = None
    control_kl: Estimate | None = None
    caveat: str = ""  # on its intervals
    by_class: list[ClassDamage] = []
    edit_size: float  # RMS length of the edit, which the controls are scaled to
    fitted_rows: int
    measured_rows: int
    outliers: int  # tokens of outlying norm, kept out of the fit and the edit
    text: str

    @property
    def yardstick(self) -> tuple[str, str]:
        """What the damage is measured by. A user's functions may share a name, and differ in their base."""
        return self.metric, "" if self.kl else rounded_base(self.base)


class Dose(Record):
    dose: float
    effect: Estimate  # change from dose 0
    random_effect: Estimate
    wrong_way: float  # share of prompts that moved against the dose
    loss_increase: Estimate | None  # language-model loss on held-out text, in nats


class Generation(Record):
    prompt: str
    dose: float
    text: str


class Steering(Record):
    """One direction at one layer, or at a band of layers at once."""

    id: str
    settings: dict[str, Any]
    layers: list[int]
    source: str
    target: str
    direction: DirectionKind
    positions: str  # last, all, generated or prompt
    measure: str  # what `effect` is, in words
    base: float  # the measure at dose 0
    prompts: int
    uncorrected_p: float | None = None  # one-sided, for the trend over doses
    beats_random: bool  # Holm-corrected over all of the run's steering
    doses: list[Dose]
    rising: list[tuple[str, float]] = []  # tokens, with their mean change of log probability at dose 1
    falling: list[tuple[str, float]] = []
    generations: list[Generation] = []  # a few; all are in generations/<id>.jsonl
    outliers: int = 0
    text: str
