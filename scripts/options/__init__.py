"""Everything that is generated from the settings classes. `make options` writes it."""

import subprocess
import sys
from pathlib import Path

from scripts.options import keywords, tables

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs/commands.md"
KEYWORDS = ROOT / "src/layerprobe/settings/keywords.py"


def generated() -> dict[Path, str]:
    """What each file should hold."""
    return {
        KEYWORDS: _tidied(keywords.typed_dicts(), KEYWORDS),
        MANUAL: tables.with_tables(MANUAL.read_text(encoding="utf-8")),
    }


def _tidied(source: str, path: Path) -> str:
    """Without unused imports, and formatted as the rest of the project is."""
    for step in (["check", "--fix-only", "--select", "F401,I"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--quiet", "--stdin-filename", str(path)]
        done = subprocess.run(command, input=source, stdout=subprocess.PIPE, encoding="utf-8", check=True)
        source = done.stdout
    return source
