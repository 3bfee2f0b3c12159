"""What a probe over tokens looked at, and how it fares on texts of each length."""

from layerprobe.results.record import AtSite, Estimate, Record


class LengthErrors(Record):
    """The test texts of `shortest` to `longest` tokens."""

    shortest: int
    longest: int
    rows: int
    errors: Estimate  # the share that is labelled wrongly
    by_class: dict[str, Estimate] = {}  # the same among the texts of each true class


class AttendedText(Record):
    """Each piece comes with its weight in the predicted class's logit; None if the probe does not read it."""

    gold: str
    predicted: str
    pieces: list[tuple[str, float | None]]


class TokenEvidence(AtSite):
    by_length: list[LengthErrors]
    texts: list[AttendedText]
    # By predicted class: the tokens, or windows, that most often weigh most in a text, with how many texts.
    heaviest: dict[str, list[tuple[str, int]]]
