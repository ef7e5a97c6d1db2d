"""What a release stored must open in every later one. Never write these folders again."""

import shutil

import pytest
from helpers import TESTS, arrays, assert_same_arrays, resume_here

import fedrac
from fedrac.report.run_page import write_run_report

FORMAT_1 = TESTS / "store/released/format-1"


def test_a_policy_of_format_1_acts_as_it_did():
    assert fedrac.load_policy(FORMAT_1).act([-0.4, 0.01]) == pytest.approx(-0.258834, abs=1e-5)


def test_a_run_of_format_1_opens_whole_and_goes_on(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    assert write_run_report(folder).is_file()
    assert_same_arrays(FORMAT_1, resume_here(folder).folder)  # read, and written again
    assert [record["round"] for record in resume_here(folder, rounds=3).metrics] == [1, 2, 3]
    assert arrays(folder)["statistics/returns/count"] == 128 * (1 + 3 * 2)
