"""A page that colours each token of some texts by a probe's score."""

from layerprobe.report import markup

# White to blue: lightness alone carries the score, so no kind of colour blindness hides it. Black is legible on
# the darkest, since text that changes its colour within a word is hard to read.
_LOWEST, _HIGHEST = (247, 251, 255), (58, 140, 208)


def render_token_scores(texts: list[list[tuple[str, float | None]]], *, title: str, legend: str) -> str:
    """A self-contained page. Each text is a list of (piece of text, score in 0..1 or None for unscored)."""
    return markup.render("tokens.html", texts=texts, title=title, legend=legend, shade=shade)


def shade(score: float) -> str:
    """The style of a token whose score is from 0 to 1."""
    score = min(1.0, max(0.0, score))
    channels = (round(low + score * (high - low)) for low, high in zip(_LOWEST, _HIGHEST, strict=True))
    return f"background:#{bytes(channels).hex()};color:#000"
