"""Secure aggregation in simulation, through the code that real sites run."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here

import fedrac
from fedrac.backends.local import inline
from fedrac.federation.client.host import Host
from fedrac.federation.messages import Failure, Report
from fedrac.federation.privacy.fixed_point import unpack
from fedrac.federation.privacy.summands import Summands
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.initial import initial_state
from fedrac.report.run_page import write_run_report
from fedrac.runs import check
from fedrac.runs.resolve import resolve
from fedrac.runs.train import carry_on, start
from fedrac.store.journal import Journal
from fedrac.store.ledger import open_ledger
from fedrac.store.metrics import read_metrics

FIVE = {"population.clients": 5, "federation.clients_per_round": 5}
SECURE = FIVE | {"privacy.secure_aggregation": True}


def tapped(heard, lost=lambda task: False):
    """A backend that notes every task with its outcome, and loses some of the outcomes."""

    @contextmanager
    def open_backend(config, clients):
        with inline(config, clients) as backend:

            def exchange(tasks):
                pairs = list(zip(tasks, backend(tasks), strict=True))
                heard.extend(pairs)
                return [Failure(t.client, "cut off") if lost(t) else o for t, o in pairs]

            yield exchange

    return open_backend


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """Both kinds of run start from it, as they set their first scales from other rollouts."""
    return str(train_here(small(FIVE), tmp_path_factory.mktemp("begun")).folder)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"federation.exchanges": 2, "federation.server_optimizer": "adam"},
        {"federation.strategy": "fedprox", "federation.order": "two-stage"},
    ],
)
def test_it_equals_the_unmasked_run(settings, begun, tmp_path):
    settings = settings | {"start_from": begun, "federation.coordinated": True}
    masked = train_here(small(SECURE | settings), tmp_path / "masked")
    plain = train_here(small(FIVE | settings), tmp_path / "plain")
    ours, theirs = arrays(masked.folder), arrays(plain.folder)
    assert ours.keys() == theirs.keys()
    for name in (name for name in ours if ours[name].dtype.kind == "f"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-5, err_msg=name)
    for line, other in zip(read_metrics(masked.folder), read_metrics(plain.folder), strict=True):
        for name in "clients", "env_steps", "episodes", "unfinished", "kl", "critic_loss":
            assert line[name] == pytest.approx(other[name], rel=1e-2), name
    assert masked.mean_return == pytest.approx(plain.mean_return, rel=1e-3)
    assert masked.worst_return is None


def test_nothing_that_the_coordinator_gets_correlates_with_an_update(tmp_path):
    heard, wide = [], {"ppo.actor_hidden": [64, 64], "federation.rounds": 1}
    start(small(SECURE | wide), tmp_path, tapped(heard))
    for task, report in heard:
        if task.kind not in ("describe", "probe"):
            assert report == task.answer(parcels=report.parcels, warnings=report.warnings)
    clients = json.loads((tmp_path / "clients.json").read_text())["clients"]
    unmasked = Host(small(FIVE | wide), clients)
    trained = [task for task, _ in heard if task.kind == "train"]
    masked = {
        t.client: r.parcels[t.client]
        for t, r in heard
        if t.step == "mask" and t.round == 1 and t.answer_bytes == Summands(trained[0]).size
    }
    assert len(trained) == len(masked) == 5
    for task in trained:
        report, size = unmasked(replace(task, step=None)), task.weights["actor"].size
        change = report.weights["actor"] - task.weights["actor"]

        def likeness(number, change=change, size=size):
            return abs(np.corrcoef(unpack(number[: 8 * size], size, 1)[0], change)[0, 1])

        assert likeness(Summands(task).of(report)) > 0.999  # as it would be without masks
        assert max(map(likeness, masked.values())) < 6 / size**0.5


@pytest.mark.parametrize("step", ["advertise", "share", "mask", "unmask"])
def test_a_client_may_drop_at_any_step(step, begun, tmp_path):
    def run(name, privacy, lost):
        config = small(
            privacy | {"start_from": begun, "federation.rounds": 1, "evaluation.every": 0}
        )
        start(config, tmp_path / name, tapped([], lost))
        return arrays(tmp_path / name)["actor"], next(read_metrics(tmp_path / name))

    ours, line = run("masked", SECURE, lambda task: (task.client, task.step) == (2, step))
    gone = 2 if step != "unmask" else None
    theirs, other = run("plain", FIVE, lambda task: (task.client, task.kind) == (gone, "train"))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert (line["clients"], line["left_out"]) == (other["clients"], other["left_out"])


def test_a_round_of_too_few_fails_cleanly_and_resumes_to_the_same_bits(tmp_path):
    def lost(task):
        return task.round == 2 and task.step == "mask" and task.client < 3

    with pytest.raises(fedrac.RunFailed, match="round 2: 2 sites sent their masked numbers"):
        start(small(SECURE), tmp_path / "cut", tapped([], lost))
    resume_here(tmp_path / "cut")
    assert_same_arrays(tmp_path / "cut", train_here(small(SECURE), tmp_path / "whole").folder)
    assert not list((tmp_path / "cut/secret").glob("[12].*"))


def test_a_resumed_run_never_asks_for_a_sum_again(tmp_path, monkeypatch):
    config, heard = small(SECURE | {"federation.exchanges": 2}), []

    def killed(task):
        if (task.round, task.turn.number) == (2, 1):
            monkeypatch.setattr(Journal, "save", lambda journal: None)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(config, tmp_path / "cut", tapped([], killed))
    monkeypatch.undo()
    carry_on(tmp_path / "cut", {}, tapped(heard))
    assert (heard[0][0].round, heard[0][0].turn.number) == (2, 1)
    assert_same_arrays(tmp_path / "cut", train_here(config, tmp_path / "whole").folder)


def test_a_client_will_not_have_one_update_summed_with_two_groups(tmp_path):
    heard, config = [], small(SECURE | {"federation.rounds": 1})
    start(config, tmp_path, tapped(heard))
    host = Host(config, json.loads((tmp_path / "clients.json").read_text())["clients"])
    tasks = [task for task, _ in heard if task.kind == "train"]

    def unmasked(tasks):
        def ask(step, parcels):
            asked = (replace(t, kind="sum", step=step, parcels=parcels(t.client)) for t in tasks)
            return {task.client: host(task) for task in asked}

        roster = {task.client: host(task).parcels[task.client] for task in tasks}
        sealed = ask("share", lambda _: roster)
        ask("mask", lambda site: {p: sealed[p].parcels[site] for p in roster if p != site})
        return list(ask("unmask", lambda _: dict.fromkeys(roster, b"")).values())

    assert all(isinstance(outcome, Report) for outcome in unmasked(tasks) + unmasked(tasks))
    assert all("summed before" in outcome.cause for outcome in unmasked(tasks[:4]))
    assert "no task to diagnose" in host(replace(tasks[0], kind="diagnose")).cause
    assert not host(replace(tasks[0], step=None)).weights


class Huge(fedrac.Transform):
    def change(self, change):
        return change + 1e10 * (self.scope.client == 1)


def test_a_client_that_would_overflow_is_named_and_left_out(tmp_path):
    train_here(small(SECURE | {"federation.transform": Huge}), tmp_path)
    for line in read_metrics(tmp_path):
        assert line["clients"] == [0, 2, 3, 4] and "overflows" in line["left_out"][0]["cause"]


def test_other_units_are_pointed_out(tmp_path, caplog):
    units = {"population.vary.unit": {"values": [1, 1, 1, 1, 1000]}}
    train_here(small_on("probes:Gauge", SECURE | units), tmp_path)
    assert "may be in other units" in caplog.text


def test_the_commands_work_on_real_workers(tmp_path):
    config = small(SECURE | {"evaluation.every": 1})
    run = fedrac.train(config, tmp_path / "run", workers=2, progress=False)
    assert_same_arrays(run.folder, train_here(config, tmp_path / "here").folder)
    best = json.loads((run.folder / "best.json").read_text())
    assert best["mean_return"] == max(line["eval_return"] for line in read_metrics(run.folder))
    assert best["confirmed"]["summed"] == [0, 1, 2, 3, 4]
    assert "saw only sums" in write_run_report(run.folder).read_text()
    assert fedrac.evaluate(run.folder, workers=1)["mean_return"] == pytest.approx(run.mean_return)


def test_check_passes_where_a_round_is_a_part_of_the_fleet(monkeypatch):
    monkeypatch.setattr(check, "processes", lambda config, clients, _: inline(config, clients))
    findings = "\n".join(check.check(small(SECURE | {"federation.clients_per_round": 3})))
    assert "5 clients played" in findings and "only masked sums" in findings


def test_a_stored_sum_still_says_who_is_not_in_it(tmp_path):
    config, clients = resolve(small(SECURE))
    with tapped([], lambda task: (task.client, task.step) == (2, "mask"))(config, clients) as run:
        coordinator = Coordinator(config, clients, run, open_ledger(tmp_path, config, False))
        state = initial_state(coordinator.send)
        (asked, lost), (stored, absent) = (coordinator.evaluate(state) for _ in range(2))
    assert asked == stored
    assert [failure.client for failure in lost] == [failure.client for failure in absent] == [2]
