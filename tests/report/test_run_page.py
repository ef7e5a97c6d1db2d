import html
import json
import re

import pytest
from helpers import small, small_on, train_here

from fedrac.cli.train import print_outcome
from fedrac.core.errors import BadInput
from fedrac.report.pages import number, size
from fedrac.report.run_page import write_run_report
from fedrac.store.folder import RunFolder


def page_of(folder):
    return write_run_report(folder).read_text(encoding="utf-8")


def test_a_trained_run_gets_one_page_with_its_numbers(tmp_path):
    run = train_here(small(), tmp_path / "cars")
    page = page_of(run.folder)
    assert f"<dt>Mean return</dt><dd>{number(run.mean_return)}</dd>" in page
    assert f"<dt>Worst client</dt><dd>{number(run.worst_return)}</dd>" in page
    assert "<dt>ppo.steps</dt><dd>128</dd>" in page
    assert (page.count("<img"), page.count("<td>shift=")) == (4, 4)
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert "Unfinished" not in page and "Diagnostics" not in page


def test_an_unfinished_run_without_evaluation_says_what_to_do(tmp_path):
    RunFolder(tmp_path).write_config(small({"evaluation.every": 0}))
    absent = [{"client": 2, "cause": "<img src=x>"}]
    records = [
        {"format_version": 1, "round": n, "train_return": None, "kl": None, "left_out": absent}
        for n in (1, 2)
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)) + '\n{"rou')
    page = page_of(tmp_path)
    assert "<img" not in page
    for words in ("2 of 3 rounds", "evaluation.every=10", "1 client missed", "<td>1, 2</td>"):
        assert words in page
    assert "<img src=x>" in html.unescape(page)


def test_a_score_over_part_of_the_fleet_says_so(tmp_path, capsys):
    faults = {"population.vary.fault.values": ["none", "none", "none", "raises"]}
    run = train_here(small_on("probes:Faulty", faults | {"federation.rounds": 1}), tmp_path)
    print_outcome(run)
    assert capsys.readouterr().out.count("  of 3 in 4 clients\n") == 2
    assert page_of(tmp_path).count("5.00 <small>of 3 in 4 clients</small>") == 2


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no run and no study"):
        write_run_report(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (-0.01234, "−0.0123"), (7, "7.00"), (99.96, "100"), (2412.6, "2,413"), (None, "–")],
)
def test_numbers_are_rounded_for_reading(value, text):
    assert number(value) == text


def test_sizes_carry_their_unit():
    assert [size(n) for n in (0, 999, 999.9, 2.5e6)] == ["0 B", "999 B", "1 kB", "2.5 MB"]
