"""Column names whose meaning is obvious, as `name_key` spells them."""

TEXT = ("text", "sentence", "statement", "datatext")  # Label Studio's is `data.text`
LIKELY_TEXT = (
    *("texts", "sentences", "sent", "content", "body", "review", "tweet", "comment", "utterance", "message"),
    *("prompt", "question", "input", "claim", "passage", "phrase", "headline"),
)
SHORT_TEXT = ("word", "token", "form", "name", "title", "entity", "term")
WORDS = ("tokens", "words", "forms")
MESSAGES = ("messages", "conversation", "conversations")
TEXT_PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question", "sent", "s")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
)
MINIMAL_PAIRS = (
    ("sentencegood", "sentencebad"),
    ("goodsentence", "badsentence"),
    ("grammatical", "ungrammatical"),
    ("good", "bad"),
)
PREFERENCES = ("chosen", "rejected")
LABEL = ("label", "labels", "class", "category", "target", "tag", "tags", "score", "sentiment", "goldlabel")
FILE = "filename"
ID = ("id", "idx", "sentid", "sentenceid")
SPLIT = ("split", "partition", "datasplit", "splitname")
MAYBE_SPLIT = ("set", "subset", "dataset", "fold", "part", "usage", "phase", "istest", "istrain")

KNOWN = frozenset((FILE, "istest", "system", "user", "assistant")).union(
    TEXT, LIKELY_TEXT, SHORT_TEXT, WORDS, MESSAGES, LABEL, ID, SPLIT, *TEXT_PAIRS, *MINIMAL_PAIRS[:2]
)


def beside_classes(name: str) -> str:
    """A row's own `label` column makes way for the classes of the texts that are made from it."""
    return "pair_label" if name.lower() == "label" else name
