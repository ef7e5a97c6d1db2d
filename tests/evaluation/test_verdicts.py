"""No verdict is flattered by crashes, or by episodes that end early or are cut short."""

import json
import math

import pytest
from helpers import train_here
from scripted import action_of, scripted

from fedrac.cli.scores import closing_lines
from fedrac.evaluation.comparisons import Pair, doubts_about
from fedrac.report.run_page import write_run_report
from fedrac.store.folder import RunFolder
from fedrac.store.references import Played

FRAGILE = {"population.vary.limit.values": [9, 9, 9, 0.5]}


def outcome(config, folder):
    run = train_here(config, folder)
    best = json.loads((folder / "best.json").read_text())
    lines = "\n".join(closing_lines(RunFolder(folder), config))
    return run, best["comparisons"]["controller"], lines


def test_a_policy_that_fails_on_a_client_never_beats_one_that_does_not(tmp_path):
    run, _, lines = outcome(scripted([0.2, 0.9], FRAGILE), tmp_path)
    assert (action_of(run.policy), run.failures) == (0.2, {})
    assert run.worst_return == pytest.approx(2) and "Beats your controller" in lines
    assert "Round 2, which scored 9.00. The policy fails on client 3" in lines


def test_failures_are_named_and_lose_to_a_controller_that_runs(tmp_path):
    run, comparison, lines = outcome(scripted([0.9], FRAGILE), tmp_path)
    assert run.failures == {"client 3": "OverflowError: the valve is stuck"}
    assert (run.worst_return, comparison["verdict"]) == (-math.inf, "loses")
    for text in (lines, write_run_report(tmp_path).read_text()):
        assert "fails on client 3" in text and "Beats your controller" not in text


@pytest.mark.parametrize(
    ("fault", "ends"),
    [("terminated", "truncated"), ("truncated", "truncated"), ("terminated", "terminated")],
)
def test_ending_early_is_no_plain_win_whichever_flag_says_so(fault, ends, tmp_path):
    costly = {"population.kwargs": {"limit": 0.0, "fault": fault, "ends": ends, "base": -1.0}}
    _, comparison, lines = outcome(scripted([0.1], costly), tmp_path)
    assert comparison["difference"] == pytest.approx(10 - 2.7)
    assert (comparison["verdict"], comparison["early_endings"]) == ("cannot tell", [1, 0])
    assert "ends 100% of its episodes early, and the controller 0%" in lines


def test_ending_early_wins_where_the_user_says_that_it_is_the_goal(tmp_path):
    goal = {"population.kwargs": {"limit": 0.0, "fault": "terminated", "base": -1.0}}
    config = scripted([0.1], goal | {"population.allow": ["early-endings"]})
    assert outcome(config, tmp_path)[1]["verdict"] == "wins"


@pytest.mark.parametrize(("cost", "doubts"), [(1, []), (2, ["early-endings"])])
def test_where_all_episodes_terminate_a_sooner_end_must_cost_no_more_at_each_step(cost, doubts):
    controller = Played((-30, -40), (30, 40), ("terminated",) * 2)
    policy = Played((-5 * cost, -6 * cost), (5, 6), ("terminated",) * 2)
    assert doubts_about(scripted([0]), "controller", [Pair(policy, controller)]) == doubts


def test_an_evaluation_that_was_cut_short_is_no_plain_return(tmp_path):
    run, comparison, lines = outcome(scripted([0.5], {"evaluation.max_steps": 4}), tmp_path)
    assert (run.cut, comparison["verdict"]) == (1, "cannot tell")
    for text in (lines, write_run_report(tmp_path).read_text()):
        assert "100% of the episodes were cut short" in text
