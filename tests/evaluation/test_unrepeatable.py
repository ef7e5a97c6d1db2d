"""Verdicts where no seed brings an episode back, and the count of all steps."""

import itertools
import json
from typing import ClassVar

import numpy as np
import pytest
from helpers import small_on, small_sac, train_here
from recorded import Counted
from scipy.stats import ttest_ind
from tanks import Tank

import fedrac
from fedrac.cli.train import print_outcome
from fedrac.evaluation.comparisons import Difference, unpaired
from fedrac.report.verdicts import final_findings
from fedrac.runs.check import check

pytestmark = pytest.mark.usefixtures("no_workers")

ONE = {"population.clients": 1, "federation.clients_per_round": 1}


def test_one_clients_interval_is_welchs():
    policy, controller = np.random.default_rng(0).normal(0, [[1], [5]], (2, 7))
    (mean, margin), [own] = unpaired(policy[None], controller[None])
    expected = ttest_ind(policy, controller, equal_var=False).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(expected))
    assert own == pytest.approx((mean, margin))


def test_luck_wins_or_loses_once_in_twenty_and_the_episodes_asked_for_are_enough():
    rng = np.random.default_rng(0)

    def verdicts(gap, episodes):
        luck = rng.normal(0, [[1], [2], [5]], (600, 2, 3, episodes))
        return [unpaired(ours + gap, theirs)[0] for ours, theirs in luck]

    by_luck = verdicts(0, 10)
    assert np.mean([each.verdict != "cannot tell" for each in by_luck]) == pytest.approx(
        0.05, abs=0.025
    )
    more = Difference(1.0, np.mean([each.margin for each in by_luck])).more_episodes(10)
    assert 0.75 < np.mean([each.verdict == "wins" for each in verdicts(1, 10 + more)]) < 0.92


class Wearing(Tank):
    """Each episode pays 10 less than the one before it, whoever drives and whatever the seed."""

    episodes = itertools.count()
    drivers: ClassVar = []

    def reset(self, *, seed=None, options=None):
        result = super().reset()
        self.bonus = -10 * next(self.episodes)
        return result

    def step(self, action):
        if not self.steps:
            self.drivers.append("C" if action[0] == 5 else "p")
        return super().step(action)

    def error(self, action):
        return 0.0


def test_a_drift_favours_neither_as_they_take_turns(tmp_path):
    settings = {"population.controller": lambda: lambda _: [5], "evaluation.episodes": 4}
    run = train_here(small_on(Wearing, ONE | settings | {"federation.rounds": 1}), tmp_path)
    assert "".join(Wearing.drivers[-8:]) == "pCCppCCp"
    confirmed = json.loads((run.folder / "best.json").read_text())["confirmed"]
    again = fedrac.evaluate(tmp_path, env=Wearing, settings=settings)
    for comparison in (each["comparisons"]["controller"] for each in (confirmed, again)):
        assert (comparison["difference"], comparison["paired"]) == (0, False)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (small_sac, {}),
        (small_on, {"federation.exchanges": 2, "federation.order": "two-stage"}),
        (small_on, {"federation.mode": "pooled"}),
    ],
)
def test_every_step_of_each_client_is_counted_and_foreseen(make, settings, tmp_path, capsys):
    Counted.taken.clear()
    fleet = {"population.vary": {"gain": {"values": [1.0, 2.0]}}, "population.clients": 2}
    fleet |= {"population.allow": ["unused-argument"], "federation.clients_per_round": 2}
    fleet |= {"population.controller": "tanks:exact", "population.step_seconds": 3600}
    config = make(Counted, settings | fleet)
    print_outcome(train_here(config, tmp_path))
    stored = json.loads((tmp_path / "steps.json").read_text())["clients"]
    assert [sum(steps) for steps in stored.values()] == [Counted.taken[1], Counted.taken[2]]
    most = max(Counted.taken.values())
    assert f"{most}, or {most / 24:.1f} days, for the busiest client" in capsys.readouterr().out
    [*_, foreseen] = check(config)
    assert int(foreseen.split()[2].rstrip(",")) == pytest.approx(most, abs=16)


def test_a_loss_to_an_old_score_gives_way_to_the_verdict_by_turns(tmp_path):
    settings = {"population.controller": lambda: lambda _: [5], "evaluation.episodes": 4}
    settings |= ONE | {"federation.rounds": 1}
    best = json.loads(
        (train_here(small_on(Wearing, settings), tmp_path).folder / "best.json").read_text()
    )
    best["comparisons"]["controller"]["verdict"] = "loses"
    assert final_findings(best)[0].verdict == "cannot tell"
