import ctypes
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from helpers import random_policy

from fedrac import BadInput, Config
from fedrac.envs.robots import profiler_clock
from fedrac.population.factory import make_env
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.walkers import Walker

LEG, THIGHS = "geom.leg_geom.size", "geom.bthigh+fthigh.size"


def robot(name, arguments):
    return make_env(Config(population={"env": name}), arguments)


def simulator(name, arguments):
    return open_simulator(Config(population={"env": name}), 0, arguments)


def model(name, arguments):
    return robot(name, arguments).unwrapped.model


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("name", "stock"), [("Hopper-v5", {LEG: 0.04}), ("HalfCheetah-v5", {THIGHS: 0.046})]
)
def test_the_fast_path_is_gymnasiums_robot(name, stock):
    fast, plain = simulator(name, stock), GymSimulator(gym.make(name), timeout=600)
    assert isinstance(fast, Walker)
    policy, rng = random_policy(plain.spaces), np.random.default_rng(0)
    policy = replace(policy, normalise=policy.normalise._replace(scale=3 * policy.normalise.scale))
    ends, fastest = 0, 0
    for length in (1, 90, 700, 209, 300):  # living on between rollouts, up to a time limit
        noise = 3 * policy.noise(rng, length, correlation=0.8)
        ours, theirs = (side.collect(policy, noise, seed=1) for side in (fast, plain))
        assert ours.steps.rewards == pytest.approx(theirs.steps.rewards, abs=1e-6)
        for mine, stocks in zip(
            ours.steps._replace(rewards=theirs.steps.rewards), theirs.steps, strict=True
        ):
            np.testing.assert_array_equal(mine, stocks, strict=True)
        assert [e.total for e in ours.episodes] == pytest.approx([e.total for e in theirs.episodes])
        assert [e[1:] for e in ours.episodes] == [e[1:] for e in theirs.episodes]
        ends, fastest = ends + len(ours.episodes), max(fastest, abs(ours.steps.observations).max())
    assert ends
    assert fastest >= 10  # where the Hopper's view is clipped
    for max_steps, sampled in ((5, False), (2000, False), (2000, True)):
        ours, theirs = (
            side.play(policy, 2, max_steps, np.random.default_rng(3) if sampled else None)
            for side in (fast, plain)
        )
        assert ours == (pytest.approx(theirs.total), *theirs[1:])


def test_an_argument_that_changes_gymnasiums_rules_leaves_the_fast_path():
    assert isinstance(simulator("Hopper-v5", {LEG: 0.05, "healthy_reward": 2}), GymSimulator)


def test_mujocos_profiler_is_off_and_changes_no_step():
    def run(clock):
        env = robot("Hopper-v5", {})
        if clock:
            profiler_clock().value = ctypes.cast(clock, ctypes.c_void_p).value
        env.reset(seed=0)
        observation = [env.step(np.ones(3, np.float32))[0] for _ in range(20)][-1]
        profiler_clock().value = None
        return observation.tolist(), env.unwrapped.data.timer[0].duration

    (without, untimed), (with_clock, timed) = (
        run(None),
        run(ctypes.CFUNCTYPE(ctypes.c_double)(time.perf_counter)),
    )
    assert without == with_clock
    assert untimed == 0 < timed


def test_a_thicker_leg_is_heavier():
    thin, thick = (model("Hopper-v5", {LEG: size}).body("leg").mass[0] for size in (0.01, 0.10))
    assert thick / thin == pytest.approx(123.4, abs=0.1)


def test_the_cheetah_keeps_its_total_mass_and_warns_of_nothing(capfd, recwarn):
    cheetah = model("HalfCheetah-v5", {THIGHS: 0.09})
    assert cheetah.geom("bthigh").size[0] == cheetah.geom("fthigh").size[0] == 0.09
    assert cheetah.body_mass.sum() == pytest.approx(14)
    assert "deprecated" not in capfd.readouterr().err + str([w.message for w in recwarn])


def test_any_model_takes_edits_beside_its_own_arguments():
    edits = {
        "body.torso.mass": 9,
        "geom.foot*.friction": 0.3,
        "geom.leg_geom.mass": 2,
        "gravity": 3.7,
    }
    env = robot("Walker2d-v5", edits | {"reset_noise_scale": 0})
    walker = env.unwrapped.model
    assert (walker.body("torso").mass[0], walker.body("leg").mass[0]) == pytest.approx((9, 2))
    assert walker.geom("foot_geom").friction[0] == walker.geom("foot_left_geom").friction[0] == 0.3
    assert walker.opt.gravity.tolist() == [0, 0, -3.7]
    assert not env.reset(seed=0)[0][1:].any()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"geom.leg_gem.size": 0.1}, "Did you mean 'leg_geom'"),
        ({"geom.leg_geom.colour": 1}, "geom.NAME.size"),
        ({LEG: -1}, "above 0"),
        ({LEG: "thick"}, "takes a number"),
    ],
)
def test_a_wrong_edit_is_named(edit, message):
    with pytest.raises(BadInput, match=message):
        robot("Hopper-v5", edit)
