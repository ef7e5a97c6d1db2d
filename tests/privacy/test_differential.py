"""Differential privacy: the accounting, the noise, and what one client can move."""

import shutil
import stat
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from helpers import SMALL, arrays, assert_same_arrays, cli, flags, resume_here, small, train_here
from scipy.stats import norm

import fedrac
from fedrac.core.moments import Moments, Statistics
from fedrac.federation.outcomes import Anomaly, Failure
from fedrac.federation.server.initial import initial_state
from fedrac.learners.registry import learner_for
from fedrac.privacy import gaussian
from fedrac.privacy.accounting import (
    CALIBRATION_SPANS,
    Terms,
    check_budget,
    epsilon_of,
    multiplier_for,
)
from fedrac.privacy.gaussian import SHARES, Mechanism
from fedrac.privacy.state import PrivacyState, open_privacy_state
from fedrac.report.run_page import write_run_report
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.trajectory import LEGAL_ACTIONS
from fedrac.runs.loop import coordinator_for
from fedrac.runs.remote import Homes
from fedrac.runs.resolve import resolve
from fedrac.runs.serve import coordinate
from fedrac.store.metrics import read_metrics

PRIVATE = {"population.clients": 20, "privacy.epsilon": 4.0}
KEY = bytes(32)


@pytest.mark.parametrize(
    ("rate", "multiplier", "steps", "epsilon"),
    [(0.1, 1, 100, 7.046603), (1, 5, 50, 6.572970), (1 / 60, 1, 100, 1.194588)],
)
def test_the_known_answers(rate, multiplier, steps, epsilon):
    assert epsilon <= epsilon_of(multiplier, rate, steps, 1e-5) < epsilon + 1e-3


def test_the_multiplier_is_the_least_that_keeps_the_budget():
    assert 1 <= multiplier_for(1.194588, 1 / 60, 100, 1e-5) < 1.002


def test_a_tiny_epsilon_gets_no_more_noise_than_it_needs():
    """Without sampling, n steps are one Gaussian mechanism, whose δ has a closed form."""
    epsilon, steps = 0.01, 100
    mu = steps**0.5 / multiplier_for(epsilon, 1.0, steps, 1e-5)
    delta = norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.9e-5 < delta <= 1e-5


def test_sampling_is_poisson_and_follows_the_key():
    def sizes(key):
        mechanism = Mechanism(PrivacyState(key), Terms(1, 0.1, 10, 0))
        return np.array([len(mechanism.sample(str(number), 100)) for number in range(2000)])

    assert sizes(KEY).mean() == pytest.approx(10, abs=0.3)
    assert sizes(KEY).var() == pytest.approx(9, abs=1)
    assert (sizes(KEY) == sizes(KEY)).all() and (sizes(KEY) != sizes(b"other")).any()


class Fleet:
    """Answers with made-up reports, through the real coordinator."""

    def __init__(self, settings, answer, amend=lambda report: report):
        config, clients = resolve(small(PRIVATE | settings))
        self.privacy_state = PrivacyState(KEY, Terms(2.0, 1.0, 20, 8))
        self.answer, self.spaces = answer, open_simulator(config, 0, {}).spaces
        self.amend = amend
        self.coordinator = coordinator_for(config, clients, self.backend, self.privacy_state)

    def backend(self, tasks):
        return [self.amend(self.report(task)) for task in tasks]

    def report(self, task):
        if task.kind == "describe":
            return task.answer(spaces=self.spaces)
        if (given := self.answer(task)) is None:
            return Failure(task.client, "absent")
        change, size = given
        changes = {name: np.full_like(task.weights[name], change) for name in task.steering}
        seen, earned = (Moments(8, np.full(n, size), np.full(n, size**2)) for n in (2, ()))
        moments = Statistics(seen, earned)
        return task.answer(steps=8, changes=changes, statistics=moments, metrics={"kl": size})


@pytest.mark.parametrize("exchanges", [1, 4])
def test_the_noise_has_the_size_that_is_accounted_for(exchanges):
    settings = {"ppo.actor_hidden": [128, 128], "federation.exchanges": exchanges}
    coordinator = Fleet(settings, lambda task: (0, 1.0)).coordinator
    before = initial_state(coordinator.send)
    after, record = coordinator.run_round(before)
    each = 2.0 * 0.1 * (exchanges / SHARES["actor"]) ** 0.5 / 20
    moved = after.weights["actor"] - before.weights["actor"]
    assert moved.std() == pytest.approx(each * exchanges**0.5, rel=0.02)
    assert abs(moved.mean()) < moved.std() / 30
    assert record["epsilon"] == epsilon_of(2.0, 1.0, 9, 1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"federation.exchanges": 2, "federation.order": "two-stage"}]
)
@pytest.mark.parametrize("absurd", [(1e9, 1e16), (-1e9, 1e-5)])
def test_one_absurd_client_moves_no_release_past_its_bound(settings, absurd, monkeypatch):
    """Each release is replayed from the first run, so both see the same history."""
    mean, released, sums = Mechanism.mean, {}, {False: {}, True: {}}

    def run(takes_part):
        def spy(mechanism, number, label, vectors, size, share):
            vectors = list(vectors)
            sums[takes_part][number, label] = gaussian.clipped_sum(vectors, size), share
            found = mean(mechanism, number, label, vectors, size, share)
            return released.setdefault((number, label), found)

        def answer(task):
            return (1e-3, 0.5) if task.client else absurd if takes_part else None

        monkeypatch.setattr(Mechanism, "mean", spy)
        coordinator = Fleet(settings, answer).coordinator
        state = coordinator.aggregation.calibrate(coordinator.send, initial_state(coordinator.send))
        return coordinator.run_round(coordinator.run_round(state)[0])[0]

    without, with_it = run(False), run(True)
    budgets = {}
    for (number, label), (total, share) in sums[True].items():
        gap = np.linalg.norm(total - sums[False][number, label][0])
        assert 0.1 < gap <= 1 + 1e-9, label
        budgets[number or label] = budgets.get(number or label, 0) + share
    assert list(budgets.values()) == pytest.approx([1] * 10)
    # With the releases held equal, nothing else that the state holds may differ.
    np.testing.assert_equal(*(_flat(replace(s, env_steps=0)) for s in (without, with_it)))


def _flat(state):
    return vars(state) | {"statistics": state.statistics.to_arrays(), "spaces": None}


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1e-4), (300, 2), (-1e6, 1e5), (5, 0)])
def test_votes_find_a_scale_of_any_size(mean, deviation):
    own = Moments(9, np.array([mean], float), np.array([deviation**2], float))
    own, shared = Statistics(own, Moments(9, np.zeros(()), np.ones(()))), Statistics.empty(1)
    for span in CALIBRATION_SPANS:
        shared = gaussian.moved(shared, gaussian.vote(shared, own, span), span)
    found = shared.observations
    assert found.mean[0] == pytest.approx(mean, abs=deviation / 10 + 1e-9)
    assert found.scale[0] == pytest.approx(deviation, rel=0.1) if deviation else found.scale[0] > 1


def test_a_run_is_secret_yet_resumes_exactly_and_keeps_its_budget(tmp_path, caplog):
    def stop(record):
        if record["round"] == 1:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")

    config = small(PRIVATE | {"federation.rounds": 12, "federation.clients_per_round": 1})
    whole = train_here(config, tmp_path / "whole", stop).folder
    assert_same_arrays(whole, resume_here(tmp_path / "cut").folder)
    other = train_here(config, tmp_path / "other").folder
    assert (arrays(whole)["actor"] != arrays(other)["actor"]).all()
    assert "20 clients are too few to learn anything" in caplog.text

    lines = list(read_metrics(whole))
    spent = [line["epsilon"] for line in lines]
    assert spent == sorted(set(spent)) and 3.95 < spent[-1] <= 4
    assert spent == [line["epsilon"] for line in read_metrics(tmp_path / "cut")]
    assert "not this file" in lines[0]["privacy"]
    assert stat.S_IMODE((whole / "secret").stat().st_mode) == 0o700
    assert [file.name for file in (whole / "secret").iterdir()] == ["key.json"]
    assert not (whole / "best.safetensors").exists()
    assert "Spent ε" in write_run_report(whole).read_text()

    with pytest.raises(fedrac.BadInput, match="past the budget of 4"):
        resume_here(whole, rounds=13)
    settings = (whole / "config.toml").read_text()
    (whole / "config.toml").write_text(settings.replace("epsilon = 4.0", "epsilon = 9.0"))
    resume_here(whole, rounds=13)
    *_, last = read_metrics(whole)
    assert 4 < last["epsilon"] < 5 and last["noise_multiplier"] == lines[0]["noise_multiplier"]
    (whole / "secret/key.json").unlink()
    with pytest.raises(fedrac.BadInput, match="is missing"):
        resume_here(whole, rounds=14)


def test_an_empty_round_adds_its_noise_and_is_recorded():
    fleet = Fleet({"federation.exchanges": 2}, lambda task: (0, 1.0))
    private = fleet.coordinator.aggregation
    private.mechanism = replace(private.mechanism, terms=Terms(1, 1e-9, 1, 0))
    before = initial_state(fleet.coordinator.send)
    after, record = fleet.coordinator.run_round(before)
    assert (record["clients"], record["train_return"], after.round) == ([], None, 1)
    assert (after.weights["critic"] != before.weights["critic"]).all()


def test_check_says_that_a_fleet_is_too_small():
    result = cli("check", "mountain-cars", *flags(SMALL | PRIVATE), "--workers=1")
    assert "too few to learn anything at ε = 4" in result.stdout, result.stderr
    assert "noise multiplier" in result.stdout


def test_a_client_in_other_units_is_named_and_still_counts(caplog):
    def amend(report):
        return replace(report, anomalies=(Anomaly("rewards"),) * (report.client == 3))

    coordinator = Fleet({}, lambda task: (0, 1e6 if task.client == 3 else 1.0), amend).coordinator
    _, record = coordinator.run_round(initial_state(coordinator.send))
    assert record["clients"] == list(range(20))
    assert "in other units. It counts all the same" in caplog.text
    assert "left out" not in caplog.text and "per-client" not in caplog.text


@pytest.mark.parametrize(("with_masks", "is_said"), [(1, False), (20, True)])
def test_the_policy_tells_of_action_masks_only_by_a_vote(with_masks, is_said, monkeypatch, caplog):
    def amend(report):
        legal = {LEGAL_ACTIONS: 0.5} if report.client < with_masks else {}
        return replace(report, metrics=report.metrics | legal)

    def spy(mechanism, number, label, vectors, size, share):
        budgets[number] += share
        return mean(mechanism, number, label, vectors, size, share)

    mean, budgets = Mechanism.mean, {1: 0, 2: 0}
    monkeypatch.setattr(Mechanism, "mean", spy)
    fleet = Fleet({"federation.rounds": 2}, lambda task: (0, 1.0), amend)
    two = {"kind": "Discrete", "shape": [], "sizes": [2], "starts": [0], "dtype": "int64"}
    fleet.spaces, coordinator = replace(fleet.spaces, action=two), fleet.coordinator
    coordinator.aggregation.mechanism = Mechanism(fleet.privacy_state, Terms(0.25, 1.0, 20, 0))
    state, _ = coordinator.run_round(coordinator.run_round(initial_state(coordinator.send))[0])
    assert state.spaces.masked == is_said != ("does not ask for a mask" in caplog.text)
    assert budgets == pytest.approx({1: 1, 2: 1})


def test_the_wait_for_one_site_does_not_depend_on_the_others():
    def answer(task):
        quorums.add((task.kind, task.quorum))
        return 0, 1.0

    quorums, coordinator = set(), Fleet({}, answer).coordinator
    state = coordinator.aggregation.calibrate(coordinator.send, initial_state(coordinator.send))
    coordinator.run_round(state)
    assert quorums == {("calibrate", 20), ("train", 20)}


def test_a_key_that_comes_home_or_is_copied_stays_its_owners(tmp_path):
    config, secret = resolve(small(PRIVATE))[0], tmp_path / "secret"
    release = safetensors.numpy.save({"mean": np.ones(1)}, {"format_version": "1"})
    Homes({0: (config, tmp_path)}).finish(0, {"secret/1.kl.safetensors": release})
    assert stat.S_IMODE(secret.stat().st_mode) == 0o700
    Homes({0: (config, tmp_path)}).finish(0, {"metrics.jsonl": b""})
    assert not list(secret.iterdir())
    secret.chmod(0o755)
    privacy_state = open_privacy_state(tmp_path, config, has_begun=False)
    assert stat.S_IMODE(secret.stat().st_mode) == 0o700 and "key=" not in repr(privacy_state)


def test_serving_again_before_round_1_releases_nothing_new(tmp_path):
    def scales_sent(size):
        """Sites whose readings are of `size` report on two samples, and then the run is stopped."""
        sent = []

        def answer(task):
            if task.client == 0:
                sent.append(task.statistics.observations.mean.tolist())
            if len(sent) == 3:
                raise KeyboardInterrupt
            return 0, size

        backend = Fleet({}, answer).backend
        with pytest.raises(KeyboardInterrupt):
            coordinate(config, tmp_path, lambda *_: nullcontext(backend))
        return sent

    config = small(PRIVATE | {"federation.clients_per_round": 20})
    first = scales_sent(1.0)
    assert first[0] != first[2] and scales_sent(50.0) == first


def test_a_fleet_that_grows_keeps_its_terms_and_its_one_beta():
    terms = Terms(50.0, 1.0, 3, 8)
    check_budget(resolve(small(PRIVATE | {"federation.clients_per_round": None}))[0], terms)
    with pytest.raises(fedrac.BadInput, match="clients_per_round = 3"):
        check_budget(resolve(small(PRIVATE | {"federation.clients_per_round": 4}))[0], terms)
    state = initial_state(Fleet({}, None).coordinator.send)
    learner = learner_for(small(PRIVATE), state.spaces)
    assert learner.hyperparameters({"betas": np.full(3, 8.0)}, client=19) == {"beta": 8.0}
