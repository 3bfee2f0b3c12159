from pathlib import Path

from layerprobe.data.corpus import Text
from layerprobe.data.readers.conllu import read_conllu
from layerprobe.data.readers.decoding import check_line_lengths, decode, read_bytes
from layerprobe.data.readers.remarks import Remarks
from layerprobe.settings.data import ReadSettings


def read_file(path: Path, name: str, settings: ReadSettings, remarks: Remarks) -> list[Text]:
    """The texts of one file, which messages call `name`."""
    content = decode(read_bytes(path), name, settings.encoding, remarks)
    check_line_lengths(content, name)
    return read_conllu(content, name, remarks)
