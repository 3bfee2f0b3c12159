"""A file's bytes to text with LF line ends, however it was compressed and encoded."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.errors import LayerprobeError

MOST_BYTES = 10**9
LONGEST_LINE = 5 * 10**6

_CHUNK = 2**24
_MARKS = (  # UTF-32's mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV",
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
    too_large = LayerprobeError(
        f"{path} holds more than the limit of {MOST_BYTES / 1e9:g} GB. Give a sample of its rows."
    )
    content = bytearray()
    try:
        if path.stat().st_size > MOST_BYTES:
            raise too_large
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := stream.read(_CHUNK):
                content += chunk
                if len(content) > MOST_BYTES:
                    raise too_large
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise LayerprobeError(f"{path} is a damaged or unfinished gzip file. Copy it again.") from None
    except OSError as error:
        raise LayerprobeError(f"Cannot read {path}: {error.strerror}.") from None
    return bytes(content)


def decode(content: bytes, name: str, encoding: str | None, reading_log: ReadingLog) -> str:
    """Text from bytes. A byte order mark outranks `encoding`, since a folder's files may differ."""
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise LayerprobeError(f"{name} is {kind}.")
    marked = next((codec for mark, codec in _MARKS if content.startswith(mark)), None)
    known = marked or encoding or _unmarked_utf16(content)
    try:
        text = content.decode(known or "utf-8")
    except LookupError:
        raise LayerprobeError(f"Unknown --encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(known or "utf-8", "replace").count("\n") + 1
        if known or not _looks_western(content):
            raise LayerprobeError(
                f"{name}, line {line}: not valid {known or 'UTF-8'}. Save the file as UTF-8, "
                "or name its encoding with --encoding (such as cp1252, cp1251 or gb18030)."
            ) from None
        reading_log.warnings.append(
            f"{name} is not UTF-8 (line {line}) and was read as Windows-1252. "
            "If that is wrong, give --encoding."
        )
        text = content.decode("cp1252")
    except UnicodeError as error:
        raise LayerprobeError(f"Cannot read {name} with --encoding {encoding}: {error}.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LayerprobeError(
            f"{name}, line {line}: a NUL byte, so this is not a text file, or it needs --encoding."
        )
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


def _unmarked_utf16(content: bytes) -> str | None:
    head = content[:2000]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(len(head) / 40, 4 * min(even, odd)):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _looks_western(content: bytes) -> bool:
    """Whether Windows-1252 is a safe guess: not damaged UTF-8, and not another script's code page."""
    if re.search(rb"[\x00\x81\x8d\x8f\x90\x9d]", content):
        return False
    lenient = content.decode("utf-8", "replace")
    broken = lenient.count("\ufffd")
    sound = len(lenient) - len(lenient.encode("ascii", "ignore")) - broken
    in_runs = sum(len(run) for run in re.findall(rb"[\xa1-\xff]{4,}", content))
    return sound * 10 < broken and in_runs * 4 < broken
