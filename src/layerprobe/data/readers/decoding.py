"""A file's bytes to text with LF line ends, however it was compressed and encoded."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from layerprobe.errors import LayerprobeError

MOST_BYTES = 10**9
LONGEST_LINE = 5 * 10**6

_CHUNK = 2**16
_GIVE_ENCODING = "Save the file as UTF-8, or name its encoding with `--encoding` (such as cp1252 or gb18030)."
_NEVER_IN_TEXT = re.compile(r"\0|\x1b\$[@B)]")  # ISO-2022's escapes are valid UTF-8
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive, not text. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office document. Save it as a plain .xlsx or as CSV",
    b"%PDF-": "a PDF. Give a text file, such as CSV or JSONL",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The non-blank lines. Only LF ends one: `splitlines` would also break at U+0085 and U+2028."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def chunks_of(path: Path) -> Iterator[bytes]:
    """A file's content a little at a time, unpacked if it is gzip."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := stream.read(_CHUNK):
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise LayerprobeError(f"{path} is a damaged or unfinished gzip file. Copy it again.") from None
    except OSError as error:
        raise LayerprobeError(f"Cannot read {path}: {error.strerror}.") from None


def decode(content: bytes, name: str, encoding: str | None = None) -> str:
    """Text from bytes: in `encoding`, or else in the form of Unicode that the first bytes declare."""
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise LayerprobeError(f"{name} is {kind}.")
    encoding = encoding or json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise LayerprobeError(f"Unknown `--encoding {encoding!r}`. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise _refusal(name, before, f"not valid {encoding.removesuffix('-sig')}") from None
    except UnicodeError as error:
        raise LayerprobeError(f"Cannot read {name} with `--encoding {encoding}`: {error}.") from None
    if content.startswith(codecs.BOM_UTF8) and not codecs.lookup(encoding).name.startswith("utf-8"):
        raise LayerprobeError(
            f"{name}, line 1: it is marked as UTF-8, not {encoding}. Leave out `--encoding`."
        )
    if odd := _NEVER_IN_TEXT.search(text):
        raise _refusal(name, text[: odd.start()], "a NUL byte" if odd[0] == "\0" else "an escape code")
    return _with_plain_line_ends(text)


def _refusal(name: str, text_before: str, cause: str) -> LayerprobeError:
    line = _with_plain_line_ends(text_before).count("\n") + 1
    return LayerprobeError(f"{name}, line {line}: {cause}. {_GIVE_ENCODING}")


def _with_plain_line_ends(text: str) -> str:
    # Files joined with `cat` keep their marks, and DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n")
    if text.count("\r") > text.count("\n"):
        text = text.replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")


def check_line_lengths(text: str, name: str) -> None:
    """Refuse a line that no real row could fill."""
    start = 0
    while len(text) - start > LONGEST_LINE:
        end = text.rfind("\n", start, start + LONGEST_LINE + 1)
        if end < 0:
            line = text.count("\n", 0, start) + 1
            raise LayerprobeError(
                f"{name}, line {line}: longer than the limit of {LONGEST_LINE:,} characters. "
                "Put one row on each line."
            )
        start = end + 1
