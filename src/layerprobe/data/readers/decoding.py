"""A file's bytes to text with LF line ends, however it was compressed and encoded."""

import codecs
import gzip
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.errors import LayerprobeError

MOST_BYTES = 10**9
LONGEST_LINE = 5 * 10**6

_CHUNK = 2**16
# Likeliest first. The library's own favourite is the tidiest reading, and data is untidy: by that
# measure a short file of sound UTF-8 can lose to Windows-1252, and one in Windows-1252 to UTF-16.
_RANKS = {"ascii": 0, "utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_GIVE_ENCODING = "Save the file as UTF-8, or name its encoding with --encoding (such as cp1251 or gb18030)."
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive, not text. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office document. Save it as a plain .xlsx or as CSV",
    b"%PDF-": "a PDF. Give a text file, such as CSV or JSONL",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_lines(path: str | Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """The non-blank lines of a text file, stripped, each with its line number."""
    path = Path(path).expanduser()
    text = decode(read_bytes(path), path.name, encoding, ReadingLog())
    check_line_lengths(text, path.name)
    return [(number, line.strip()) for number, line in numbered_lines(text)]


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The non-blank lines. Only LF ends one: `splitlines` would also break at U+0085 and U+2028."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzip."""
    content = bytearray()
    for chunk in chunks_of(path):
        content += chunk
        if len(content) > MOST_BYTES:
            raise LayerprobeError(
                f"{path} holds more than the limit of {MOST_BYTES / 1e9:g} GB. Give a sample of its rows."
            )
    return bytes(content)


def chunks_of(path: Path) -> Iterator[bytes]:
    """The same, a little at a time."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := stream.read(_CHUNK):
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise LayerprobeError(f"{path} is a damaged or unfinished gzip file. Copy it again.") from None
    except OSError as error:
        raise LayerprobeError(f"Cannot read {path}: {error.strerror}.") from None


def decode(content: bytes, name: str, encoding: str | None, reading_log: ReadingLog) -> str:
    """Text from bytes. A byte order mark outranks `encoding`, since a folder's files may differ."""
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise LayerprobeError(f"{name} is {kind}.")
    if encoding and not content.startswith(_MARKS):
        text = _decoded_as(encoding, content, name)
    else:
        text = _recognised(content, name, reading_log)
    if "\0" in text:
        raise _nul_refusal(name, text.count("\n", 0, text.index("\0")) + 1)
    return _with_plain_line_ends(text)


def _decoded_as(encoding: str, content: bytes, name: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError:
        raise LayerprobeError(f"Unknown --encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise LayerprobeError(f"{name}, line {line}: not valid {encoding}. {_GIVE_ENCODING}") from None
    except UnicodeError as error:
        raise LayerprobeError(f"Cannot read {name} with --encoding {encoding}: {error}.") from None


def _recognised(content: bytes, name: str, reading_log: ReadingLog) -> str:
    matches = from_bytes(content, cp_isolation=list(_RANKS), threshold=math.inf, preemptive_behaviour=False)
    readings = [reading for match in matches for reading in (match, *match.submatch)]
    match = min(filter(_is_text, readings), key=lambda reading: _RANKS[reading.encoding], default=None)
    if match is None and b"\0" in content:
        raise _nul_refusal(name, content.count(b"\n", 0, content.index(b"\0")) + 1)
    if match is None:
        raise LayerprobeError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. {_GIVE_ENCODING}")
    text = str(match)
    if match.encoding == "cp1252" and (odd := re.search(r"[^\0-\x7f]{1,20}[^\r\n]{0,20}", text)):
        line = text.count("\n", 0, odd.start()) + 1
        reading_log.warnings.append(
            f"{name} is not UTF-8 and was read as Windows-1252, so line {line} has {odd[0]!r}. "
            "If that is wrong, give --encoding."
        )
    return text


def _is_text(match: CharsetMatch) -> bool:
    """UTF-16 read as single bytes is full of NULs, and other bytes read as UTF-16 lose their line breaks."""
    text = str(match)
    has_lines = "\n" in text or "\r" in text or not re.search(rb"[\r\n]", match.raw)
    return match.bom or ("\0" not in text and has_lines)


def _nul_refusal(name: str, line: int) -> LayerprobeError:
    return LayerprobeError(
        f"{name}, line {line}: a NUL byte, so this is not a text file, or it needs --encoding."
    )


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
