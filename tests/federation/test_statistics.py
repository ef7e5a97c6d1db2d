"""No one reading or client ruins the shared scales, and the odd one is named."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import arrays, small, small_on, train_here
from hypothesis import given
from hypothesis import strategies as st
from probes import Gauge

import fedrac
from fedrac.core.moments import Moments, Statistics
from fedrac.core.seeds import generator
from fedrac.federation.client.scaling import observation_moments, winsorised_rewards
from fedrac.federation.server.statistics import bounded
from fedrac.store.folder import RunFolder

LEARNS = {
    "federation.rounds": 25,
    "ppo.learning_rate": 0.01,
    "ppo.epochs": 5,
    "evaluation.episodes": 3,
}
GOOD = -1.6  # ignoring the reading scores about −5
DEVIATION = 3**-0.5  # of a sound Gauge's readings


class Glitching(Gauge):
    """In the rollout numbered `when` among all of this client's, `count` steps go wrong."""

    rollouts = 0

    def __init__(self, when=-1, count=1, part="reading"):
        super().__init__()
        self.when, self.left, self.part, self.counted = when, count, part, False

    def step(self, action):
        seen, reward, *rest = super().step(action)
        if self.when >= 0 and not self.counted:
            self.counted, Glitching.rollouts = True, Glitching.rollouts + 1
        if Glitching.rollouts == self.when + 1 and self.counted and self.left:
            self.left -= 1
            seen[0], reward = (65535, reward) if self.part == "reading" else (seen[0], 65535)
        return seen, reward, *rest


class Waking(Gauge):
    """Its readings have next to no spread until `awake` is set."""

    awake = False

    def __init__(self, hum):
        super().__init__(unit=1 if self.awake else hum)


@pytest.fixture(autouse=True)
def without_probes(monkeypatch):
    """These environments count their rollouts."""
    monkeypatch.setattr("fedrac.runs.beginning.probed", lambda send, state: state)


def train(folder, env, settings, callback=None):
    run = train_here(small_on(env, LEARNS | settings), folder, callback)
    return run, [client["return"] for client in RunFolder(folder).read_evaluation()["clients"]]


def reward_scale(run):
    return arrays(run.folder)["statistics/returns/variance"] ** 0.5


@pytest.mark.parametrize(("when", "count"), [(0, 1), (3, 1), (0, 20), (3, 20), (3, 128)])
def test_wild_readings_leave_the_scale_alone(when, count, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Glitching, "rollouts", 0)
    faults = {
        "population.vary.when": {"values": [-1, -1, when, -1]},
        "population.kwargs.count": count,
    }
    run, returns = train(tmp_path, Glitching, faults)
    assert run.policy.normalise.scale == pytest.approx(DEVIATION, rel=0.05)
    assert min(returns) > GOOD
    assert caplog.messages and all(
        m.startswith("Client 2 ") and "reading 0" in m for m in caplog.messages
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"federation.statistics": "per-client"}, {"federation.clients_per_round": 1}],
)
def test_a_wild_reward_leaves_the_scale_alone(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(Glitching, "rollouts", 0)
    faults = {
        "population.vary.when": {"values": [2, -1, -1, -1]},
        "population.kwargs.part": "reward",
    }
    run, returns = train(tmp_path, Glitching, faults | settings)
    assert Glitching.rollouts > 3 and min(returns) > GOOD
    assert (
        max(x for name, x in arrays(run.folder).items() if name.endswith("returns/variance")) < 100
    )


@pytest.mark.parametrize(
    ("argument", "sound", "odd", "words", "settings"),
    [
        ("unit", 1, 1000, "far from the other", {}),
        ("unit", 1, 1000, "far from the other", {"federation.aggregator": "median"}),
        ("unit", 1, 1000, "far from the other", {"federation.mode": "pooled"}),
        ("unit", 1, 1000, "far from the other", {"federation.order": "two-stage"}),
        ("zero", 0, 273, "far from the other", {}),
        ("unit", 1, 0.001, "far smaller", {}),
        ("pay", 1, 1000, "rewards are far larger", {}),
    ],
)
def test_other_units_are_named_and_harm_no_other(
    argument, sound, odd, words, settings, tmp_path, caplog
):
    fleet = {f"population.vary.{argument}": {"values": [sound, sound, sound, odd]}}
    run, returns = train(tmp_path, Gauge, fleet | settings)
    assert run.policy.normalise.scale == pytest.approx(DEVIATION, rel=0.2)
    assert reward_scale(run) < 10 and min(returns[:3]) > GOOD
    assert returns[3] / (odd if argument == "pay" else 1) > GOOD
    [message] = caplog.messages
    assert message.startswith("Client 3 ") and words in message and "a scale of its own" in message


@pytest.mark.parametrize("odd", range(4))
def test_the_first_scale_is_sound_whoever_calibrates(odd, tmp_path):
    units = {"population.vary.unit": {"values": [1000 if c == odd else 1 for c in range(4)]}}
    run, _ = train(tmp_path, Gauge, units | {"federation.rounds": 1})
    assert run.policy.normalise.scale == pytest.approx(DEVIATION, rel=0.1)


def test_statistics_for_each_client_take_any_units(tmp_path, caplog):
    settings = {"population.vary.unit": {"values": [1, 1, 1, 1000]}}
    _, returns = train(tmp_path, Gauge, settings | {"federation.statistics": "per-client"})
    assert min(returns) > GOOD and not caplog.messages


@pytest.mark.parametrize(("hum", "per_round"), [(0, 3), (1e-4, 3), (1e-4, 1)])
def test_a_reading_that_starts_to_vary_gets_its_scale(
    hum, per_round, tmp_path, caplog, monkeypatch
):
    def wake(record):
        monkeypatch.setattr(Waking, "awake", record["round"] >= 3)

    settings = {"population.kwargs.hum": hum, "federation.clients_per_round": per_round}
    run, returns = train(tmp_path, Waking, settings | {"federation.rounds": 30}, wake)
    last = fedrac.load_policy(run.folder, last=True)
    assert last.normalise.scale == pytest.approx(DEVIATION, rel=0.25)
    assert min(returns) > GOOD and not caplog.messages


@pytest.mark.parametrize("env", ["hoppers", "Ant-v5", "FrozenLake-v1"])
def test_healthy_fleets_are_not_named(env, tmp_path, caplog):
    train_here(small(preset=env) if env not in gym.registry else small_on(env), tmp_path)
    assert not [
        message for message in caplog.messages if "reading" in message or "reward" in message
    ]


@given(st.integers(0, 999), st.floats(-1e30, 1e30), st.booleans())
def test_one_sample_has_a_bounded_pull(seed, wild, first):
    seen = np.random.default_rng(seed).normal(size=(1000, 1))
    shared = Moments.empty(1) if first else Moments.of(seen)
    seen[seed] = wild
    moments, _ = observation_moments(seen, shared)
    assert abs(moments.mean) < 0.2 and moments.scale < 2.5


@given(st.floats(-1e15, 1e15), st.floats(0, 1e30))
def test_one_client_has_a_bounded_pull(mean, variance):
    def statistics(mean, variance):
        return Statistics(
            Moments(100, np.array([mean]), np.array([variance])),
            Moments(100, np.array(mean), np.array(variance)),
        )

    sound, wild = statistics(0.0, 1.0), statistics(mean, variance)
    judged = bounded(sound, [sound, sound, wild], [sound, sound, wild])
    assert not judged[0].set_aside
    for moments in vars(judged[2].statistics).values():
        assert np.hypot(moments.mean, moments.variance**0.5) <= 10 + 1e-9


def test_a_client_whose_sensors_fail_is_left_out_and_costs_no_quorum(tmp_path):
    class Failing(Gauge):
        has_failed = False

        def __init__(self, fails):
            super().__init__(unit=1000 if fails and self.has_failed else 1)

    fleet = {"population.vary.fails": {"values": [0, 0, 0, 1]}, "federation.quorum": 1}
    fleet |= {"federation.clients_per_round": 4, "federation.rounds": 3}
    run, _ = train(tmp_path, Failing, fleet, lambda _: setattr(Failing, "has_failed", True))
    assert [line["clients"] for line in run.metrics] == [[0, 1, 2, 3], [0, 1, 2], [0, 1, 2]]
    assert "other units" in run.metrics[-1]["left_out"][0]["cause"]


def test_one_client_a_round_is_judged_by_the_rounds_before(tmp_path, caplog):
    fleet = {"population.vary.unit": {"values": [1, 1, 1, 1000]}, "federation.clients_per_round": 1}
    run, _ = train(tmp_path, Gauge, fleet)
    assert run.policy.normalise.scale == pytest.approx(DEVIATION, rel=0.1)
    assert [message[:9] for message in caplog.messages] == ["Client 3 "]


def test_a_reading_that_wakes_on_some_clients_only_gets_its_scale():
    def statistics(share):
        seen = (np.arange(1000) < 1000 * share).astype(float)
        return Statistics(Moments.of(seen[:, None]), Moments.of(seen))

    quiet, awake = statistics(0), statistics(0.5)
    assert not bounded(statistics(0.001), [awake], [quiet, quiet, awake])[0].set_aside


@pytest.mark.parametrize(("tail", "named"), [([-999], True), (2.0 ** np.arange(5, 14), False)])
def test_a_long_tail_is_no_glitch(tail, named):
    seen = np.append(np.random.default_rng(0).uniform(15, 25, 500), tail)[:, None]
    assert bool(observation_moments(seen, Moments.empty(1))[1]) == named


@pytest.mark.parametrize("code", [65535, -999])
@pytest.mark.parametrize("count", [2, 50, 200])
def test_a_burst_of_one_glitch_needs_no_other_client_to_be_kept_out(code, count):
    seen = np.random.default_rng(0).uniform(-1, 1, (1000, 1))
    seen[:count] = code
    moments, [anomaly] = observation_moments(seen, Moments.empty(1))
    assert moments.scale == pytest.approx(DEVIATION, rel=0.2) and anomaly.kind == "glitch"


def test_a_force_that_comes_and_goes_keeps_its_scale():
    rng = np.random.default_rng(0)
    seen = np.append(rng.normal(0, 0.001, 900), rng.uniform(1, 100, 100))[:, None]
    assert observation_moments(seen, Moments.empty(1))[0].scale == pytest.approx(seen.std())


def test_a_lone_clients_first_wild_reward_is_named_and_kept_out(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Glitching, "rollouts", 0)
    lone = {"population.clients": 1, "federation.clients_per_round": 1, "federation.rounds": 1}
    run, _ = train(tmp_path, Glitching, lone | {"population.kwargs": {"when": 0, "part": "reward"}})
    assert reward_scale(run) < 10 and "Client 0: a reward took a value far" in caplog.text


@pytest.mark.parametrize(("usual", "ends"), [(0, False), (-10, False), (-1e-4, True)])
def test_a_rare_prize_is_no_wild_reward(usual, ends):
    rewards = np.append(usual * np.random.default_rng(0).random(999), 5000)
    assert winsorised_rewards(rewards, (rewards > 0) & ends, Moments.empty()) is rewards


@pytest.mark.parametrize("argument", ["unit", "pay"])
def test_two_odd_clients_that_calibrate_first_do_not_set_the_scale(argument, tmp_path):
    first = generator(0, "calibration").permutation(6)[:2]
    fleet = {f"population.vary.{argument}": {"values": [1000 ** (c in first) for c in range(6)]}}
    run, _ = train(tmp_path, Gauge, fleet | {"population.clients": 6, "federation.rounds": 1})
    assert run.policy.normalise.scale.max() < 1 and reward_scale(run) < 10


@pytest.mark.parametrize("mean", [-90, 90])
def test_of_two_first_rollouts_the_wide_one_is_set_aside(mean):
    sound, wide = (
        Statistics(Moments(99, np.array([centre]), np.array([spread**2])), Moments.of(np.ones(9)))
        for centre, spread in [(0, 0.5), (mean, 500)]
    )
    assert [each.set_aside for each in bounded(Statistics.empty(1), [sound, wide])] == [False, True]


def test_a_client_near_zero_among_spread_out_ones_is_not_named(tmp_path, caplog):
    fleet = {"population.vary.zero": {"values": [0, 20, 40, 60]}, "federation.rounds": 3}
    run, _ = train(tmp_path, Gauge, fleet | {"federation.clients_per_round": 4})
    assert not caplog.messages and not any(line["left_out"] for line in run.metrics)
