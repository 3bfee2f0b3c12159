"""What the readers have to tell the user, gathered as they go."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ReadingLog:
    """Becomes a Corpus's notes, warnings and counts of dropped rows."""

    notes: dict[str, list[str]] = field(default_factory=dict)  # choice -> the files it was made for
    warnings: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    empty_rows: list[str] = field(default_factory=list)  # the origins of those dropped for lack of a text
    names_files: bool = False  # a table was read for its text, and names an image or a clip in each row too

    def note(self, name: str, choice: str) -> None:
        """Record a choice made for one file."""
        self.notes.setdefault(choice, []).append(name)

    def worded_notes(self) -> tuple[str, ...]:
        """Each choice once, however many files share it."""
        return tuple(
            f"{', '.join(names) if len(names) <= 3 else f'{len(names)} files'}: {choice}"
            for choice, names in self.notes.items()
        )
