"""What was measured at each layer. Scores are fractions, on the test set unless named dev."""

from typing import Any

from layerprobe.results.record import Estimate, Record


class Baseline(Record):
    score: Estimate
    control: Estimate | None = None
    selectivity: Estimate | None = None
    dev_score: float | None = None
    dspr: Estimate | None = None
    root_accuracy: Estimate | None = None
    nspr: Estimate | None = None


class ClassScore(Record):
    name: str
    support: int
    precision: float
    recall: float
    f1: float


class Slice(Record):
    """The score on the test rows that have one value of a --by column."""

    column: str
    value: str
    rows: int
    score: Estimate
    control: Estimate | None = None


class Detection(Record):
    """Two-class measures. A row's score is the probability of `positive`."""

    positive: str
    threshold: float | None = None  # in log odds
    recall_at_1_fpr: Estimate | None  # threshold set on dev; None, with `note`, when dev is too small
    false_positive_rate: Estimate | None  # what that threshold really gives here
    note: str | None = None
    calibration_error: Estimate
    calibration: list[tuple[float, Estimate, int]]  # per filled bin: mean score, share positive, rows
    histograms: dict[str, list[int]]  # class -> rows in each of 20 equal bins from 0 to 1


class LearningPoint(Record):
    rows: int
    score: float
    control: float | None = None


class CodeLength(Record):
    """Online code length of the training labels, in bits."""

    bits: float
    uniform_bits: float
    prior_bits: float
    saving_over_prior: Estimate  # bits per label
    compression: Estimate
    control_bits: float | None = None
    control_compression: Estimate | None = None
    prior_compression: float
    learning_curve: list[LearningPoint]


class LayerResult(Record):
    layer: int
    name: str | None = None  # for captured modules
    score: Estimate
    dev_score: float
    control: Estimate | None
    selectivity: Estimate | None
    margin: Estimate  # over Result.best_baseline
    converged: bool
    steps: int = 0
    over_majority: Estimate | None = None  # or over the mean, or the chain
    over_floor: Estimate | None = None  # selectivity minus that of random word vectors
    over_layer_0: Estimate | None = None
    macro_f1: Estimate | None = None
    balanced_accuracy: Estimate | None = None
    seen: Estimate | None = None  # rows whose control key occurs in train
    unseen: Estimate | None = None
    without_overlap: Estimate | None = None  # rows that share no text or --group value with train
    spearman: Estimate | None = None
    auroc: Estimate | None = None
    detection: Detection | None = None
    untrained: Estimate | None = None
    untrained_control: Estimate | None = None
    over_untrained: Estimate | None = None
    conditional_bits: Estimate | None = None
    compression: float | None = None
    code_length: CodeLength | None = None
    uuas: Estimate | None = None
    dspr: Estimate | None = None
    root_accuracy: Estimate | None = None
    nspr: Estimate | None = None
    per_class: list[ClassScore] = []
    confusions: list[tuple[int, int, int]] = []  # gold, predicted (indices into data.classes), rows
    slices: list[Slice] = []


class CapacityPoint(Record):
    name: str  # "rank 4", "linear", "MLP 1000"
    parameters: int
    score: Estimate
    control: Estimate | None
    selectivity: Estimate | None
    converged: bool


class Capacity(Record):
    layer: int
    points: list[CapacityPoint]
    text: str


class EvaluatedLayer(Record):
    layer: int
    score: Estimate
    auroc: Estimate | None = None
    balanced_accuracy: Estimate | None = None
    detection: Detection | None = None
    inverted: bool = False


class Evaluation(Record):
    """The run's probes, unchanged, on another labelled set."""

    name: str
    source: str | None  # where to read it again; None for data that came as Python objects
    settings: dict[str, Any]  # every option, those taken from the run included
    fingerprint: str = ""
    rows: int
    majority_score: float | None  # always guessing the training majority; None for regression
    shared_texts: int
    shared_groups: int | None
    dropped_reasons: dict[str, int] = {}
    layers: list[EvaluatedLayer]
    text: str
