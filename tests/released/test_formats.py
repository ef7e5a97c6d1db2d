"""What a release stored must open in every later one. Never write these folders again.

The keys and tokens in them were made for these tests, and guard nothing.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays, cli, resume_here

import fedrac
from fedrac.report.run_page import write_run_report

HERE = Path(__file__).parent


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_policy_acts_as_it_did():
    policy = fedrac.load_policy(HERE / "format-1")
    assert policy.act([-0.4, 0.01]) == pytest.approx(-0.258834, abs=1e-5)


def test_a_run_opens_whole_and_goes_on(tmp_path):
    folder = shutil.copytree(HERE / "format-1", tmp_path / "run")
    assert write_run_report(folder).is_file()
    stored = arrays(HERE / "format-1")
    stored["learner/betas"] = stored.pop("beta")
    np.testing.assert_equal(arrays(resume_here(folder).folder), stored)  # read, and written again
    assert [record["round"] for record in resume_here(folder, rounds=3).metrics] == [1, 2, 3]
    assert arrays(folder)["statistics/returns/count"] == 128 * (1 + 3 * 2)


def test_a_table_run_goes_on_with_the_same_clients(tmp_path):
    folder = resume_here(shutil.copytree(HERE / "table-1", tmp_path / "run"), rounds=3).folder
    evaluation = json.loads((folder / "evaluation.json").read_text())
    assert evaluation["round"] == 3
    assert [client["params"]["shift"] for client in evaluation["clients"]] == [-0.5, 0.25, 1]


def test_a_study_is_reported_with_every_value_that_it_had(tmp_path):
    folder = shutil.copytree(HERE / "study-1", tmp_path / "study")
    assert cli("report", folder).returncode == 0
    for table in ("summary.csv", "differences.csv"):
        for old, new in zip(rows(HERE / "study-1" / table), rows(folder / table), strict=True):
            for name in old.keys() - {"format_version"}:
                assert new[name] == old[name] or float(new[name]) == pytest.approx(float(old[name]))
