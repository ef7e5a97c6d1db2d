"""The soft actor-critic, its buffer, and episodes that outlast its rollouts."""

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, layout_of, resume_here, small_sac, train_here
from hidden import Drift
from scipy.integrate import trapezoid
from tanks import Tank

import fedrac
from fedrac.config import load_config
from fedrac.config.sac import SAC
from fedrac.learners.sac.buffer import Buffer
from fedrac.learners.sac.fits import sampled
from fedrac.rollouts.trajectory import Rollout, Trajectory

pytestmark = pytest.mark.usefixtures("no_workers")

QUIET = {"evaluation.every": 0}


def test_it_learns_from_a_few_hundred_steps_and_is_personalised(tmp_path):
    settings = {"federation.rounds": 25, "sac.gamma": 0.5, "sac.learning_rate": 0.01}
    settings |= {"sac.critic_learning_rate": 0.01, "sac.buffer": 300}
    run = train_here(
        small_sac(Tank, settings | {"federation.clients_per_round": 4}), tmp_path / "run"
    )
    assert run.policy.act([[-0.5], [0.5]])[:, 0] == pytest.approx([4, 6], abs=0.3)
    assert [line["buffer_steps"] for line in run.metrics[::12]] == [17, 221, 300]
    assert not [name for name in arrays(run.folder) if "buffer" in name]
    gentle = {"sac.updates": 40, "population.clients": 1}
    fedrac.personalise(run.folder, tmp_path / "own", rounds=1, episodes=6, settings=gentle)
    own = fedrac.load_policy(tmp_path / "own", client=0)
    assert own.act([0.5])[0] == pytest.approx(6, abs=0.5)


class Shaken(Drift):
    """Draws from NumPy's global generator too."""

    def step(self, action):
        return super().step(action + np.random.normal())


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Shaken, {"population.kwargs.steps": 40}),
        (Drift, {"population.kwargs.steps": 34, "privacy.secure_aggregation": True}),
        (Drift, {"federation.mode": "pooled"}),
        (Drift, {"federation.mode": "alone", "federation.local_rollouts": 2}),
    ],
)
def test_a_run_resumes_to_the_same_bits_in_the_midst_of_its_episodes(env, settings, tmp_path):
    settings |= QUIET | {"federation.clients_per_round": 4}
    whole = train_here(small_sac(env, settings | {"federation.rounds": 5}), tmp_path / "whole")
    assert sum(line["episodes"] for line in whole.metrics) >= 8  # none fits in one rollout
    train_here(small_sac(env, settings | {"federation.rounds": 2}), tmp_path / "parts")
    resume_here(tmp_path / "parts", 4)
    assert_same_arrays(resume_here(tmp_path / "parts", 5).folder, whole.folder)


class Counted(Drift):
    taken = 0

    def step(self, action):
        Counted.taken += 1
        return super().step(action)


def test_a_round_takes_no_step_but_its_own(tmp_path):
    counts = []
    train_here(
        small_sac(Counted, QUIET | {"federation.clients_per_round": 4}),
        tmp_path,
        lambda _: counts.append(Counted.taken),
    )
    assert np.diff(counts).tolist() == [4 * 17] * 2


class Unrepeatable(Drift):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def test_an_episode_that_cannot_be_played_again_gives_way_to_a_new_one(tmp_path):
    everyone = QUIET | {"federation.clients_per_round": 4, "federation.rounds": 1}
    train_here(small_sac(Unrepeatable, everyone), tmp_path)
    assert [line["episodes"] for line in resume_here(tmp_path, 3).metrics] == [0, 0, 4]


def test_a_buffer_keeps_its_latest_steps_whole_and_as_they_were_taken():
    readings = np.arange(5, dtype=np.float32)[:, None]
    ends = np.array([[0, 0, 1, 0, 0], [0, 0, 0, 0, 1]], bool)
    steps = Trajectory(readings, 3 - readings, 2.0 ** np.arange(5), readings + 0.5, *ends)
    buffer = Buffer.of(Rollout(steps, []), np.ones(1)).after({}, capacity=4)
    drawn = buffer.draw(np.random.default_rng(0), 99)
    assert np.unique(np.column_stack(drawn), axis=0).tolist() == [
        [1, 1, 2, 1.5, 0],
        [2, 1, 4, 2.5, 1],
        [3, 0, 8, 3.5, 0],
        [4, -1, 16, 4.5, 0],
    ]
    assert set(buffer.draw(np.random.default_rng(0), 99, latest=2).rewards) == {8, 16}


@pytest.mark.parametrize("bounded", [True, False])
def test_an_actions_density_sums_to_one(bounded):
    actor = layout_of([1, 2], stds=1).unpack(np.float32([0, 0, 0.8, 0, np.log(0.4)]))
    noise = np.linspace(-5, 5, 2001, dtype=np.float32)[None]
    actions, log_probs = sampled(actor, 0 * noise, noise, np.array([[bounded]]))
    assert trapezoid(np.exp(log_probs), actions[0]) == pytest.approx(1, abs=1e-3)
    assert (abs(actions).max() < 1) == bounded


def test_a_rounds_steps_grow_unless_they_are_set():
    steps = [SAC().steps_in(number) for number in (0, 1, 17, 18, 999)]
    assert steps == [50, 50, 50, 53, 250]
    assert SAC(steps=7).steps_in(999) == 7


def test_a_preset_lends_it_only_its_task():
    config = load_config("mountain-cars", {"federation.learner": "sac"})
    assert config.ppo.noise_correlation == 0 and config.population.clients == 60


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population.env": "CartPole-v1"}, "needs actions that are numbers"),
        ({"network.memory": 8}, "network.memory does not work with federation.learner = 'sac'"),
        ({"privacy.epsilon": 4.0}, "privacy.epsilon does not work"),
        ({"federation.exchanges": 2}, "federation.exchanges does not work"),
        ({"federation.strategy": "scaffold"}, "'scaffold' does not work"),
        ({"ppo.gamma": 0.9}, "Set sac.gamma"),
        ({"federation.learner": "ppo"}, "has no effect without federation.learner = 'sac'"),
        ({"sac.buffer": 10**7, "population.env": "Ant-v5"}, "Set sac.buffer to 1,1"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small_sac(Drift, settings), tmp_path)
