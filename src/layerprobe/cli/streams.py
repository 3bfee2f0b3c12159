"""Standard streams that never stop a command, whatever their encoding and whoever stops reading them."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast

from layerprobe.errors import LayerprobeError
from layerprobe.progress import ForgivingStream

_PLAIN_SIGNS = {
    "→": "->",
    "–": "-",
    "−": "-",
    "×": "x",
    "±": "+/-",
    "²": "2",
    "…": "...",
    "≥": ">=",
    "≤": "<=",
}


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    """Our own signs become plain ones, and any other character becomes its escape."""
    assert isinstance(error, UnicodeEncodeError)
    sign = error.object[error.start]
    return _PLAIN_SIGNS.get(sign) or sign.encode("ascii", "backslashreplace").decode(), error.start + 1


codecs.register_error("layerprobe", _stand_in)


class SafeStream(ForgivingStream):
    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        super().write(str.encode(text, encoding, "layerprobe").decode(encoding))
        return len(text)

    def check_delivered(self) -> None:
        """A reader that left, as `head` does, got all that it wanted. A full disk did not."""
        self.flush()
        if self.failure and not isinstance(self.failure, BrokenPipeError):
            raise LayerprobeError(
                f"Cannot write the output: {self.failure.strerror or self.failure}. "
                "Whatever the command saves was saved."
            )

    def finish(self) -> None:
        """Python flushes the stream once more as it exits, and would report the same failure."""
        self.flush()
        if self.failure:
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def safe_streams() -> Iterator[SafeStream]:
    """Stands in for stdout and stderr, and yields the first. Either is None if the shell closed it."""
    stdout, stderr = (SafeStream(stream or io.StringIO()) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
            yield stdout
    finally:
        stdout.finish()
        stderr.finish()
