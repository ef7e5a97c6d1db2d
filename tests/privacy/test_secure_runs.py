"""Secure aggregation in simulation, through the code that real sites run."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here

import fedrac
from fedrac.backends.local import inline, make_host
from fedrac.federation.outcomes import Failure
from fedrac.privacy.encoding import SumEncoding, unpack
from fedrac.report.run_page import write_run_report
from fedrac.runs import check
from fedrac.runs.loop import Journal
from fedrac.runs.train import carry_on, start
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
            assert report == task.answer(payloads=report.payloads, warnings=report.warnings)
    clients = json.loads((tmp_path / "clients.json").read_text())["clients"]
    unmasked = make_host(small(FIVE | wide), clients)
    trained = [task for task, _ in heard if task.kind == "train"]
    encoding = SumEncoding(small(), trained[0])
    masked = {
        t.client: r.payloads[t.client]
        for t, r in heard
        if t.step == "mask" and t.round == 1 and t.answer_bytes == encoding.size
    }
    assert len(trained) == len(masked) == 5
    for task in trained:
        report, size = unmasked(replace(task, step=None)), task.weights["actor"].size
        change = report.changes["actor"]

        def likeness(number, change=change, size=size):
            return abs(np.corrcoef(unpack(number[: 8 * size], size, 1)[0], change)[0, 1])

        assert likeness(encoding.of(report)) > 0.999  # as it would be without masks
        assert max(map(likeness, masked.values())) < 6 / size**0.5


@pytest.mark.parametrize("step", ["advertise", "mask"])
def test_a_client_that_drops_takes_its_group_out(step, begun, tmp_path):
    def run(name, privacy, lost):
        settings = {"population.clients": 6, "federation.clients_per_round": 6}
        settings |= {"start_from": begun, "federation.rounds": 1, "evaluation.every": 0}
        start(small(privacy | settings), tmp_path / name, tapped([], lost))
        return arrays(tmp_path / name)["actor"], next(read_metrics(tmp_path / name))

    ours, line = run("masked", SECURE, lambda task: (task.client, task.step) == (2, step))
    gone = [entry["client"] for entry in line["left_out"]]
    theirs, other = run("plain", FIVE, lambda task: task.client in gone and task.kind == "train")
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert len(gone) == 3 and 2 in gone and line["clients"] == other["clients"]


def test_a_round_of_too_few_fails_cleanly_and_resumes_to_the_same_bits(tmp_path):
    def lost(task):
        return task.round == 2 and task.step == "mask" and task.client < 3

    with pytest.raises(fedrac.RunFailed, match="round 2: 2 sites reported"):
        start(small(SECURE), tmp_path / "cut", tapped([], lost))
    resume_here(tmp_path / "cut")
    assert_same_arrays(tmp_path / "cut", train_here(small(SECURE), tmp_path / "whole").folder)
    assert not list((tmp_path / "cut/secret").glob("[12].*"))


def test_a_resumed_run_never_asks_for_a_sum_again(tmp_path, monkeypatch):
    config, heard = small(SECURE | {"federation.exchanges": 2}), []

    def killed(task):
        if (task.round, task.exchange.number) == (2, 1):
            monkeypatch.setattr(Journal, "save", lambda journal: None)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(config, tmp_path / "cut", tapped([], killed))
    monkeypatch.undo()
    carry_on(tmp_path / "cut", {}, tapped(heard))
    assert (heard[0][0].round, heard[0][0].exchange.number) == (2, 1)
    assert_same_arrays(tmp_path / "cut", train_here(config, tmp_path / "whole").folder)


class Huge(fedrac.Transform):
    def change(self, change):
        return change + 1e10 * (self.scope.client == 1)


def test_a_client_that_would_overflow_is_named(tmp_path):
    with pytest.raises(fedrac.RunFailed, match=r"Client 1: .* overflows"):
        train_here(small(SECURE | {"federation.transform": Huge}), tmp_path)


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


def test_a_worker_that_is_killed_with_its_keys_changes_nothing(tmp_path, caplog):
    config, killed = small(SECURE | {"federation.rounds": 2, "federation.exchanges": 2}), set()

    @contextmanager
    def open_backend(config, clients):
        """Two workers, of which one is replaced once in every sum."""
        hosts, occasion = [make_host(config, clients), make_host(config, clients)], []

        def exchange(tasks):
            if tasks[0].step == "advertise":
                occasion[:] = tasks[0].kind, tasks[0].round, tasks[0].exchange.number
            elif tasks[0].step == "mask" and tuple(occasion) not in killed:
                killed.add(tuple(occasion))
                hosts[0] = make_host(config, clients)
            return [hosts[task.client % 2](task) for task in tasks]

        yield exchange

    run = start(config, tmp_path / "killed", open_backend)
    whole = train_here(config, tmp_path / "whole")
    assert_same_arrays(run.folder, whole.folder)
    assert len(killed) >= 6 and run.mean_return == whole.mean_return
    assert "left out" not in caplog.text
