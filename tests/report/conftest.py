import csv
import html
import itertools
import json
import re

import pytest

from tests.report import synthetic


class Report:
    """What a user finds in a saved run's folder, and on the terminal."""

    def __init__(self, folder, cli):
        self.folder, self._cli = folder, cli
        self.page = (folder / "report.html").read_text(encoding="utf-8")

    def texts(self, pattern):
        return [html.unescape(found) for found in re.findall(pattern, self.page, re.DOTALL)]

    @property
    def methods(self):
        return self.texts(r'id="methods-text">\s*<p>(.*?)</p>')[0]

    @property
    def picker(self):
        return json.loads(re.search(r'id="picker-data">(.*?)</script>', self.page)[1])

    def table(self, name):
        with (self.folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def printed(self, *flags):
        status, output, errors = self._cli("report", self.folder, *flags)
        assert status == 0, errors
        return output.rpartition("\nReport: ")[0]


@pytest.fixture
def report(cli, tmp_path, monkeypatch):
    """Saves a result without its figures, which are slow."""
    monkeypatch.setattr("layerprobe.report.kit.drawing.pictures", lambda *_: {})
    monkeypatch.setenv("COLUMNS", "80")
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda result: Report(synthetic.run(result).save(next(folders)), cli)
