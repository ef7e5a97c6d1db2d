"""Each copy of a client's environment plays what it would play alone."""

from contextlib import closing
from copy import deepcopy
from functools import partial
from itertools import count

import numpy as np
import pytest
from crowds import Logged, Walk, assert_same_rollouts, collected, copies_of, policy_and_noise, timed
from doors import Doors
from gymnasium import spaces
from helpers import assert_same_arrays, small_on, train_here
from probes import Counter, Faulty, Sloppy, Spaced

import fedrac
from fedrac.backends.local import inline
from fedrac.core.seeds import generator
from fedrac.federation.client.environments import ONE_COPY
from fedrac.federation.server.dispatch import plan_to_act
from fedrac.federation.server.initial import initial_state
from fedrac.federation.tasks import Collect
from fedrac.learners.advantages import generalised_advantages
from fedrac.rollouts.copies import ONE_AT_A_TIME, TOO_LONG
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.trajectory import BadStep, Rollout
from fedrac.runs.loop import coordinator_for
from fedrac.runs.resolve import resolve
from fedrac.runs.serve import coordinate


def spaced(*both):
    return Spaced(*deepcopy(both))  # each draws from its space's generator


NESTED = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(-1, 1, (2, 2)))
ENVS = {
    "walk": Walk,
    "nested": partial(spaced, NESTED, spaces.MultiDiscrete([2, 3], start=[5, 0])),
    "matrices": partial(spaced, spaces.Box(-1, 1, (2, 2)), spaces.Box(-2, 3, (2, 1), np.float64)),
    "choice": partial(spaced, spaces.Discrete(4), spaces.Discrete(3, start=-1)),
    **{f"masks in {x}": partial(Doors, style=x) for x in ("info", "method", "both", "steps")},
}


def seeds_for(width):
    return generator(0, "copies").integers(2**31, size=width).tolist()


def each_alone(env, width, policy, noise):
    pairs = zip(np.array_split(noise, width), seeds_for(width), strict=True)
    return [open_simulator(small_on(env), 0, {}).collect(policy, *own) for own in pairs]


@pytest.mark.parametrize("steps", [60, 62])
@pytest.mark.parametrize("name", ENVS)
def test_each_copy_plays_what_a_lone_one_would(name, steps):
    copies = copies_of(env := timed(ENVS[name]), 3)
    policy, noise = policy_and_noise(copies, steps)
    ours = copies.collect(policy, noise, 0)
    assert_same_rollouts(ours, Rollout.joined(each_alone(env, 3, policy, noise)), 1e-6)
    assert list(ours.breaks) == {60: [19, 39], 62: [20, 41]}[steps]
    assert (ours.masks is not None, ours.warnings) == ("masks" in name, ())


class Sometimes(Counter):
    action_space = spaces.Discrete(2)

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"action_mask": [0, 1]} if self.steps == 2 else {}


def test_a_mask_holds_for_one_step():
    masks = collected(copies_of(timed(Sometimes, 5), 2), 10).masks
    assert masks[:, 0].tolist() == [True, True, False, True, True] * 2


def test_each_episode_has_its_own_tally():
    episodes = collected(copies_of(timed(Walk), 4), 200).episodes
    assert {each.terminated for each in episodes} == {True, False}
    assert all(each.tally == {"steps": each.length} == {"steps": each.total} for each in episodes)


def test_robots_take_turns():
    copies = copies_of("Hopper-v5", 2)
    policy, noise = policy_and_noise(copies, 2001)
    theirs = Rollout.joined(each_alone("Hopper-v5", 2, policy, noise))
    assert_same_rollouts(copies.collect(policy, noise, 0), theirs)


def in_a_run(env, settings):
    config, clients = resolve(small_on(env, {"population.envs_per_client": 4} | settings))
    with inline(config, clients) as backend:
        state = initial_state(coordinator_for(config, clients, backend).send)
        return backend(plan_to_act(Collect, state, [0]))[0]


@pytest.mark.parametrize("bootstraps", [True, False])
def test_no_advantage_flows_from_one_copy_to_another(bootstraps):
    settings = {"ppo.steps": 28, "ppo.bootstrap_time_limits": bootstraps}
    steps = in_a_run(timed(Counter, 5), settings).rollout.steps
    zeros = np.zeros(28)
    assert generalised_advantages(steps, zeros, zeros, 1, 1).tolist() == [5, 4, 3, 2, 1, 2, 1] * 4
    assert steps.terminated.tolist() == [0, 0, 0, 0, not bootstraps, 0, 0] * 4
    assert steps.next_observations.ravel().tolist() == [1, 2, 3, 4, 5, 1, 2] * 4


@pytest.mark.parametrize("env", ["probes:Gauge", "Pendulum-v1"])  # without a limit, and with one
def test_twins_meet_the_same_luck_in_every_copy(env):
    limit = {"max_episode_steps": 15} if env == "Pendulum-v1" else {}
    settings = {"ppo.twins": True, "ppo.steps": 300, "population.kwargs": limit}
    rollout = in_a_run(env, settings).rollout
    steps, twins = rollout.steps, rollout.twins
    starts = np.roll(steps.truncated, 1)
    np.testing.assert_array_equal(steps.observations[starts], steps.observations[twins][starts])
    assert len(np.unique(steps.observations[starts], axis=0)) == starts.sum() / 2
    assert (steps.raw_actions != steps.raw_actions[twins]).all()


def test_copies_that_are_kept_alive_carry_on():
    copies = copies_of(partial(Counter, 7), 3, {"population.keep_alive": True})
    first, second = collected(copies, 14), collected(copies, 14, seed=1)
    assert (first.episodes, first.warnings) == ([], ())
    assert second.steps.observations.ravel().tolist() == [5, 6, 0, 1, 2] * 2 + [4, 5, 6, 0]
    assert [(each.total, each.length) for each in second.episodes] == [(7, 7)] * 3


def test_every_copy_is_paused_and_closed(tmp_path):
    Logged.made.clear()
    settings = {"population.envs_per_client": 3, "population.keep_alive": True}
    train_here(small_on(Logged, settings | {"federation.rounds": 1}), tmp_path)
    assert sum("pause" in each.events for each in Logged.made) == 3 * 3
    assert all(each.events.count("close") == 1 for each in Logged.made)


def test_one_that_fails_to_close_leaves_none_open():
    Logged.made.clear()
    with pytest.raises(AssertionError), closing(copies_of(partial(Logged, True), 3)) as copies:
        collected(copies, 30)
    assert [each.events[-1] for each in Logged.made] == ["close"] * 3


@pytest.mark.parametrize(
    ("env", "steps", "lengths", "warnings"),
    [
        (timed(partial(Counter, 99), 10), 40, [10] * 4, ()),
        (timed(partial(Counter, 99), 10), 39, [13] * 3, (TOO_LONG,)),
        (timed(partial(Counter, 99), 10), 9, [9], (TOO_LONG,)),
        (partial(Counter, 10), 50, [10] * 5, ()),  # the first is the episode that is played alone
        (partial(Counter, 10), 49, [10, 13, 13, 13], (TOO_LONG,)),
        (partial(Counter, 10), 10, [10], (TOO_LONG,)),
        (partial(Counter, 99), 30, [30], (TOO_LONG,)),
    ],
)
def test_each_copy_gets_the_steps_for_an_episode(env, steps, lengths, warnings):
    rollout = collected(copies_of(env, 4), steps)
    assert np.diff([-1, *rollout.breaks, steps - 1]).tolist() == lengths
    assert (len(rollout.steps.rewards), rollout.warnings) == (steps, warnings)


class Solitary(Logged):
    metadata = {"one_per_process": True}  # noqa: RUF012


def test_a_simulator_that_allows_one_in_a_process_gets_no_copy():
    Logged.made.clear()
    assert collected(copies_of(Solitary, 4), 100).warnings == (ONE_AT_A_TIME,)
    assert len(Logged.made) == 1


@pytest.mark.parametrize("mode", ["federated", "pooled"])
def test_a_run_says_that_it_steps_fewer_copies(mode, tmp_path, caplog):
    settings = {"population.envs_per_client": 64, "federation.rounds": 1, "federation.mode": mode}
    unscaled = {"ppo.normalise_observations": False, "ppo.normalise_rewards": False}
    train_here(small_on(Counter, settings | unscaled), tmp_path)
    assert TOO_LONG in caplog.text


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("nan observation", BadStep, "observation that holds NaN"),
        ("nan reward", BadStep, "reward that is not finite"),
        ("old api", BadStep, "Gymnasium's interface"),
        ("raises", ZeroDivisionError, "the boiler is empty"),
    ],
)
def test_a_fault_in_one_copy_is_named(fault, error, words):
    made = count()
    copies = copies_of(lambda: Faulty(fault if next(made) == 2 else "none"), 3)
    with pytest.raises(error, match=words):
        collected(copies, 30)


def test_the_bits_do_not_depend_on_the_workers(tmp_path):
    settings = {"population.envs_per_client": 3, "population.vary.pay.uniform": [1, 2]}
    config = small_on("crowds:Walk", settings | {"federation.rounds": 2})
    one, two = train_here(config, tmp_path / "1"), fedrac.train(config, tmp_path / "2", workers=2)
    assert_same_arrays(one.folder, two.folder)


WORLD = {}


class Remote(Counter):
    """A handle on one simulator."""

    steps = property(lambda _: WORLD["steps"], lambda _, steps: WORLD.update(steps=steps))


class OneScreen(Walk):
    """Its state is its own, but all write their observations into one array."""

    screen = np.zeros(1, np.float32)

    def step(self, action):
        self.screen[:], *rest = super().step(action)
        return self.screen, *rest


@pytest.mark.parametrize(
    ("env", "width", "shares"),
    [
        *[(Remote, 2, True), (OneScreen, 2, True), (Remote, 1, False)],
        *[(env, 2, False) for env in (Walk, Sloppy, Doors, Solitary, "CartPole-v1")],
    ],
)
def test_copies_that_share_state_are_pointed_out(env, width, shares):
    config, clients = resolve(small_on(env, {"population.envs_per_client": width}))
    with inline(config, clients) as backend:
        send = coordinator_for(config, clients, backend).send
        [report], _ = send(plan_to_act(Collect, initial_state(send), [0]))
    assert (ONE_COPY in report.warnings) == shares
    assert not (shares and len(report.rollout.breaks))


def test_a_coordinator_of_sites_says_that_they_step_no_copies(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fedrac.runs.serve.start", lambda config, *_: config)
    served = coordinate(small_on(Counter, {"population.envs_per_client": 2}), tmp_path, None)
    assert served.population.envs_per_client == 1
    assert "population.envs_per_client" in capsys.readouterr().err
