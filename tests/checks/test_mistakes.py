"""Mistakes in an environment that would train without an error, and wrongly."""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from helpers import TESTS, arrays, assert_same_arrays, small_on, train_here
from probes import Counter, Gauge, Sloppy

import fedrac
from fedrac.backends.local import inline
from fedrac.checks.client import FIRST_EPISODES, UNREPEATABLE
from fedrac.checks.coordinator import probed
from fedrac.config.base import with_values
from fedrac.federation.outcomes import FailureCode
from fedrac.federation.server.dispatch import plan_to_act
from fedrac.federation.server.initial import initial_state
from fedrac.federation.tasks import Collect, Probe
from fedrac.runs.check import check
from fedrac.runs.loop import coordinator_for
from fedrac.runs.resolve import resolve


class Diary(Gauge):
    """Turns a page at each reset."""

    page = 0

    def reset(self, *, seed=None, options=None):
        self.page += 1
        return super().reset(seed=self.page)


class Tariffs(Counter):
    """Always starts alike, and walks on through its prices."""

    hour = 0

    def step(self, action):
        self.hour += 1
        self.reward = self.hour % 24
        return super().step(action)


class Unseeded(Gauge):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Stuck(Gauge):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


class StuckGlobally(Sloppy):
    def reset(self, *, seed=None, options=None):
        np.random.seed(0)
        return super().reset(seed=seed)


class StuckApart(Counter):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(1)
        return super().reset(seed=seed)

    def observe(self):
        return self.rng.random(1)


class RunningMeanStd:
    pass


class Whitened(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = RunningMeanStd()


class NormaliseByHand(gym.ObservationWrapper):
    def observation(self, observation):
        return observation / 50


class Almanac(Counter):
    """Shows the day, which each reset moves on, beside a reading that never repeats."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    day = 0

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.day, np.random.default_rng().normal()])


class Rewinding(Counter):
    """A seed takes it back to the first day."""

    def reset(self, *, seed=None, options=None):
        self.day = self.day + 1 if seed is None else 0
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.day])


class PeakScaled(gym.ObservationWrapper):
    peak = 1e-6

    def observation(self, observation):
        self.peak = max(self.peak, abs(observation).max())
        return observation / self.peak


class Jittered(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + self.np_random.normal()


def frozen_normaliser():
    env = gym.wrappers.NormalizeObservation(Gauge())
    env.update_running_mean = False
    return env


def warnings_on(env, vary=None, settings=None):
    config, clients = resolve(small_on(env, {"population.vary": vary or {}} | (settings or {})))
    with inline(config, clients) as backend:
        send = coordinator_for(config, clients, backend).send
        state = probed(send, initial_state(send))
        assert not hasattr(backend(plan_to_act(Probe, state, [0]))[0], "cause")
    return list(send.warnings)


@pytest.mark.parametrize("env", [Diary, Tariffs, Almanac, Rewinding])
def test_episodes_that_follow_from_earlier_ones_are_noticed(env):
    assert warnings_on(env) == [FIRST_EPISODES]


def test_episodes_that_never_repeat_are_sound():
    assert warnings_on(Unseeded) == [UNREPEATABLE]


@pytest.mark.parametrize("env", [Stuck, StuckGlobally, StuckApart])
def test_a_seed_of_its_own_is_refused_unless_that_is_allowed(env):
    with pytest.raises(fedrac.BadInput, match="reset uses a seed of its own"):
        warnings_on(env)
    assert warnings_on(env, settings={"population.allow": ["ignored-seed"]}) == []


def latest_reading(folder):
    """Return about the highest first reading that was trained on, if they rise evenly."""
    stored = arrays(folder)
    deviation = stored["statistics/observations/variance"][0] ** 0.5
    return stored["statistics/observations/mean"][0] + 3**0.5 * deviation


@pytest.mark.parametrize(
    ("env", "kwargs", "in_one_rollout"), [(Rewinding, {}, 26), (Counter, {"length": 5000}, 128)]
)
@pytest.mark.parametrize("mode", ["federated", "pooled"])
def test_later_days_and_later_steps_are_trained_on(env, kwargs, in_one_rollout, mode, tmp_path):
    settings = {"population.kwargs": kwargs, "federation.mode": mode, "evaluation.every": 0}
    train_here(small_on(env, settings | {"federation.rounds": 8}), tmp_path)
    assert latest_reading(tmp_path) > 3 * in_one_rollout


def test_an_environment_that_is_kept_alive_stays_on_its_worker(tmp_path):
    long = {"population.kwargs.length": 5000, "federation.rounds": 8, "evaluation.every": 0}
    config = small_on("probes:Counter", long)
    fedrac.train(config, tmp_path / "two", workers=2, progress=False)
    assert_same_arrays(tmp_path / "two", train_here(config, tmp_path / "one").folder)


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        (gym.wrappers.NormalizeObservation, "NormalizeObservation normalises observations"),
        (gym.wrappers.NormalizeReward, "NormalizeReward normalises rewards"),
        (Whitened, "Whitened normalises observations"),
        (PeakScaled, "PeakScaled normalises observations"),
    ],
)
def test_a_running_normaliser_is_refused_anywhere_in_the_stack(wrapper, words):
    def env():
        return gym.wrappers.TimeLimit(wrapper(Gauge()), 9)

    with pytest.raises(fedrac.BadInput, match=words):
        warnings_on(env)
    assert warnings_on(env, settings={"population.allow": ["running-normaliser"]}) == []


def set_on_the_wrapper(length):
    env = gym.make("CartPole-v1")
    env.length = length
    return env


class Hoarder(Gauge):
    def __init__(self, unit, length):
        super().__init__(unit)
        self.length = length


@pytest.mark.parametrize(
    ("env", "others"),
    [(lambda **_: Gauge(), []), (set_on_the_wrapper, []), (Hoarder, ["unit"])],
)
def test_an_argument_that_changes_nothing_is_refused(env, others):
    with pytest.raises(fedrac.BadInput, match="'length' changes nothing"):
        warnings_on(env, {name: {"uniform": [1, 2]} for name in ["length", *others]})


def test_a_misspelt_argument_that_is_swallowed_is_refused():
    with pytest.raises(fedrac.BadInput, match="Did you mean 'unit'"):
        warnings_on(lambda unit=1, **_: Gauge(unit), settings={"population.kwargs.untit": 2})


def test_an_argument_for_the_controller_alone_is_not_unused():
    settings = {"population.controller": lambda gain: lambda observation: [gain]}
    assert warnings_on(lambda **_: Gauge(), {"gain": {"uniform": [0, 1]}}, settings) == []


OUTSIDE = SimpleNamespace(pay=0)


class Outsourced(Counter):
    def __init__(self, pay):
        super().__init__()
        OUTSIDE.pay = pay

    def step(self, action):
        self.reward = OUTSIDE.pay
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "vary"),
    [
        ("FrozenLake-v1", {"is_slippery": [True, False]}),
        ("CliffWalking-v1" if "CliffWalking-v1" in gym.registry else "CliffWalking-v0", {}),
        ("Blackjack-v1", {"natural": [True, False]}),
        ("MountainCar-v0", {"goal_velocity": [0, 0.01]}),
        ("CartPole-v1", {"max_episode_steps": [400, 500]}),
        ("Pendulum-v1", {"g": [9, 10]}),
        ("Hopper-v5", {"geom.torso_geom.friction": [2, 3], "reset_noise_scale": [0, 0.1]}),
        (Sloppy, {}),
        (Counter, {}),
        (lambda: gym.make("FrozenLake-v1", is_slippery=False), {}),
        (Outsourced, {"pay": [1, 2]}),
        (lambda: NormaliseByHand(Gauge()), {}),
        (lambda: Jittered(Gauge()), {}),
        (frozen_normaliser, {}),
    ],
)
def test_sound_environments_raise_no_alarm(env, vary):
    assert warnings_on(env, {name: {"values": values} for name, values in vary.items()}) == []


class Exclusive(Gauge):
    open_now = most_open = 0

    def __init__(self, unit):
        super().__init__(unit)
        Exclusive.open_now += 1
        Exclusive.most_open = max(Exclusive.most_open, Exclusive.open_now)

    def close(self):
        Exclusive.open_now -= 1


def test_probes_hold_one_environment_and_change_no_bit(tmp_path, monkeypatch):
    config = small_on(Exclusive, {"population.vary.unit.uniform": [1, 2]})
    train_here(config, tmp_path / "probed")
    assert Exclusive.most_open == 1
    monkeypatch.setattr("fedrac.runs.beginning.probed", lambda send, state: state)
    assert_same_arrays(tmp_path / "probed", train_here(config, tmp_path / "plain").folder)


@pytest.mark.parametrize(
    ("env", "kwargs", "words"),
    [
        (Diary, {}, "ignore the seed"),
        (Counter, {"length": 999}, "outlasts"),
        ("Blackjack-v1", {}, ""),
    ],
)
def test_a_site_refuses_where_only_its_owner_can_keep_it_alive(env, kwargs, words, tmp_path):
    config = with_values(
        small_on(env, {"population.kwargs": kwargs}), {"site.folder": str(tmp_path)}
    )
    with inline(config, [{}]) as backend:
        [task] = plan_to_act(
            Collect, initial_state(coordinator_for(config, [{}], backend).send), [0]
        )
        last = backend([replace(task, round=number) for number in range(1, 6)])[-1]
    assert hasattr(last, "cause") == bool(words)
    assert not words or (
        last.code == FailureCode.BAD_INPUT and words in last.cause and "keep_alive" in last.cause
    )


def test_check_lists_a_warning_once(no_workers, caplog):
    [finding] = [line for line in check(small_on(Unseeded)) if line.startswith("Warning")]
    assert UNREPEATABLE in finding and UNREPEATABLE not in caplog.text


class Roamer(Gauge):
    """Reads a file by a relative path, and then moves to another directory."""

    def __init__(self):
        super().__init__(unit=len(Path("probes.py").read_text()))

    def reset(self, *, seed=None, options=None):
        os.chdir(os.sep)
        return super().reset(seed=seed)


def test_every_environment_is_made_in_the_commands_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS)
    run = train_here(small_on(Roamer, {"population.envs_per_client": 2}), tmp_path)
    assert not any(record["left_out"] for record in run.metrics) and Path.cwd() == TESTS
