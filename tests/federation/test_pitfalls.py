"""Mistakes in an environment that would train without an error, and wrongly."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_arrays, small_on, train_here
from probes import Counter, Gauge, Sloppy

from fedrac.backends.local import inline
from fedrac.federation.client.probes import OWN_SEED, UNREPEATABLE
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.initial import initial_state
from fedrac.federation.server.pitfalls import point_out_pitfalls
from fedrac.federation.server.transitions import plan_to_act
from fedrac.rollouts.replays import REPLAYS
from fedrac.runs.check import check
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


def warnings_on(env, vary=None, kwargs=None):
    settings = {"population.vary": vary or {}, "population.kwargs": kwargs or {}}
    config, clients = resolve(small_on(env, settings))
    with inline(config, clients) as backend:
        send = Coordinator(config, clients, backend).send
        state = initial_state(send)
        assert not hasattr(backend(plan_to_act("probe", state, [0]))[0], "cause")
        point_out_pitfalls(send, state)
    return list(send.warnings)


@pytest.mark.parametrize(
    ("env", "warning"),
    [(Diary, REPLAYS), (Tariffs, REPLAYS), (Unseeded, UNREPEATABLE)]
    + [(env, OWN_SEED) for env in (Stuck, StuckGlobally, StuckApart)],
)
def test_episodes_that_ignore_the_seed_are_pointed_out(env, warning):
    assert warnings_on(env) == [warning]


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        (gym.wrappers.NormalizeObservation, "NormalizeObservation normalises observations"),
        (gym.wrappers.NormalizeReward, "NormalizeReward normalises rewards"),
        (Whitened, "Whitened normalises observations"),
    ],
)
def test_a_normalising_wrapper_is_named_anywhere_in_the_stack(wrapper, words):
    [warning] = warnings_on(lambda: gym.wrappers.TimeLimit(wrapper(Gauge()), 9))
    assert words in warning and "ppo.normalise_" in warning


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
def test_an_argument_that_changes_nothing_is_named(env, others):
    [warning] = warnings_on(env, {name: {"uniform": [1, 2]} for name in ["length", *others]})
    assert "'length' seems to change nothing" in warning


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
    ],
)
def test_sound_environments_raise_no_alarm(env, vary):
    assert warnings_on(env, {name: {"values": values} for name, values in vary.items()}) == []


class Exclusive(Gauge):
    open_now = most_open = 0

    def __init__(self, spare):
        super().__init__()
        Exclusive.open_now += 1
        Exclusive.most_open = max(Exclusive.most_open, Exclusive.open_now)

    def close(self):
        Exclusive.open_now -= 1


def test_probes_hold_one_environment_and_change_no_bit(tmp_path, monkeypatch, caplog):
    config = small_on(Exclusive, {"population.vary.spare.uniform": [0, 1]})
    train_here(config, tmp_path / "probed")
    assert (Exclusive.most_open, caplog.text.count("'spare' seems")) == (1, 1)
    monkeypatch.setattr("fedrac.runs.loop.point_out_pitfalls", lambda *_: None)
    assert_same_arrays(tmp_path / "probed", train_here(config, tmp_path / "plain").folder)


@pytest.mark.parametrize(("env", "expected"), [(Diary, (REPLAYS,)), ("Blackjack-v1", ())])
def test_a_site_notices_replays_in_the_rollouts_that_it_collects_anyway(env, expected):
    config = small_on(env)
    with inline(config, [{}]) as backend:
        [task] = plan_to_act("collect", initial_state(Coordinator(config, [{}], backend).send), [0])
        reports = backend([replace(task, round=number) for number in range(1, 6)])
    assert (reports[0].warnings, reports[-1].warnings) == ((), expected)


def test_check_lists_a_warning_once(monkeypatch, caplog):
    monkeypatch.setattr("fedrac.runs.check.processes", lambda *given: inline(*given[:2]))
    [finding] = [line for line in check(small_on(Stuck)) if line.startswith("Warning")]
    assert OWN_SEED in finding and OWN_SEED not in caplog.text
