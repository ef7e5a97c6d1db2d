import errno
import os

import pytest
from helpers import cli, small_on, train_here

from fedrac.cli import _ending

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_evaluate_shows_accents_in_an_ascii_locale_and_says_how_many_it_scored(tmp_path):
    (tmp_path / "fleet.csv").write_text("fault\nKöln\nBern\n", encoding="utf-8")
    settings = {"population.table": tmp_path / "fleet.csv", "population.clients": None}
    settings |= {"federation.clients_per_round": 2, "federation.rounds": 1}
    run = train_here(small_on("probes:Faulty", settings), tmp_path / "run")
    (tmp_path / "other.csv").write_text("fault\nKöln\nraises\n", encoding="utf-8")
    other = f"--set=population.table={tmp_path / 'other.csv'}"
    result = cli("evaluate", run.folder, other, "--workers=1", env=os.environ | ASCII)
    assert result.returncode == 0, result.stderr
    mean, worst, *_, scored, absent = result.stdout.splitlines()
    assert mean.endswith("of 1 in 2 clients") and worst.endswith("of 1 in 2 clients")
    assert scored.endswith(r"fault=K\xf6ln") and "left out" in absent
    assert "1 of these 2 clients are the same" in result.stderr


@pytest.mark.parametrize(
    ("number", "cure", "code"),
    [(errno.EROFS, "another folder", 2), (errno.EACCES, "Allow it", 2), (errno.ENOSPC, "room", 1)],
)
def test_a_file_that_cannot_be_written_is_named_with_the_cure(number, cure, code):
    message, status = _ending(OSError(number, os.strerror(number), "run/report.html"))
    assert message.startswith("run/report.html: ") and cure in message and status == code
