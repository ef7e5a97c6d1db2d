"""The built-in memory, by itself and with the features that it meets."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import (
    assert_same_arrays,
    random_policy,
    resume_here,
    small_on,
    train_here,
)
from hidden import Drift, Lanes, pi
from probes import Spaced

import fedrac
from fedrac.core.spaces.actions import action_encoder
from fedrac.learners.inputs import as_sequence, unrolled, with_states
from fedrac.learners.ppo.update import PPOUpdate
from fedrac.models.networks import Layout
from fedrac.models.passes import batch_outputs, unroll
from fedrac.models.policy import PlainActor
from fedrac.rollouts.describe import describe
from fedrac.rollouts.disturbance import collect_disturbed, with_fresh_noise
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.jax_actor import JaxActor
from fedrac.rollouts.trajectory import Rollout
from fedrac.store.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("no_workers")

MEMORY = {"network.memory": 8, "evaluation.references": []}
CAR = "fedrac.envs.mountain_car:ShiftedMountainCar"
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(-np.inf, np.inf), spaces.Box(0, 1)])


def remembering(env, settings=None):
    return small_on(env, MEMORY | (settings or {}))


def test_it_learns_from_its_own_last_action_under_masks(tmp_path):
    learns = {"federation.rounds": 12, "ppo.epochs": 6, "ppo.learning_rate": 0.01}
    run = train_here(remembering(Lanes, learns | {"evaluation.episodes": 10}), tmp_path)
    assert run.mean_return == 7  # without memory it is 1
    actor = fedrac.load_policy(tmp_path).start()
    lanes = [actor.act([0], mask=[1, 0, 1]) for _ in range(6)]
    assert lanes in ([0, 2] * 3, [2, 0] * 3)
    alone = fedrac.evaluate(
        tmp_path / "policy.safetensors", settings={"population.env": "hidden:Lanes"}
    )
    assert alone["mean_return"] == 7


ALIVE = {"population.keep_alive": True}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Drift, ALIVE | {"ppo.fused": False, "population.fast_paths": False}),
        (Drift, ALIVE | {"population.envs_per_client": 3}),
        (Drift, {"ppo.twins": True, "population.kwargs.steps": 100}),
        (Drift, {"federation.mode": "pooled", "population.envs_per_client": 2}),
        (CAR, ALIVE | {"population.envs_per_client": 3}),
        (Drift, {"population.vary.mass.uniform": [1, 2], "population.context": ["mass"]}),
    ],
)
def test_the_learner_sees_the_policy_that_acted(env, settings, tmp_path, monkeypatch):
    """With next to no noise, each action is the mean that the actor had at its step."""
    compared = []

    def compare(update, network, start, *_):
        old, _ = update._old_policy
        compared.append((np.asarray(old.mean), update.steps.raw_actions))
        return start, {"kl": 0.0}

    monkeypatch.setattr(PPOUpdate, "fit", compare)
    still = {"ppo.actor_gain": 1, "ppo.initial_std": 1e-6, "ppo.search": False}
    train_here(remembering(env, still | settings | {"evaluation.every": 0}), tmp_path)
    means, actions = map(np.concatenate, zip(*compared, strict=True))
    np.testing.assert_allclose(means, actions, atol=1e-4)
    assert actions.std() > 0.01


def drifting(policy, *lengths):
    simulator = GymSimulator(Drift(), 10)
    noise = np.split(policy.noise(np.random.default_rng(0), sum(lengths)), np.cumsum(lengths)[:-1])
    return [simulator.collect(policy, part, 0) for part in noise]


def test_a_second_rollout_goes_on_with_the_memory_of_the_first():
    policy = random_policy(describe(Drift()), memory=8)
    (whole,) = drifting(policy, 60)
    parts = Rollout.joined(drifting(policy, 10, 15, 35))
    assert list(parts.resumed) == [10]  # the third begins with an episode
    np.testing.assert_allclose(parts.steps.raw_actions, whole.steps.raw_actions, atol=1e-6)


@pytest.mark.parametrize("is_one_sequence", [False, True])
def test_sequences_give_the_outputs_of_single_steps(is_one_sequence):
    policy = random_policy(describe(Drift()), memory=8)
    stretches = drifting(policy, 21, 40)
    stretches[0].steps.truncated[-1] = True
    layout = Layout(policy.network.architecture)
    weights = np.concatenate(policy.network.arrays, None)
    weights += np.random.default_rng(0).normal(0, 0.2, layout.size).astype(np.float32)
    sequence = as_sequence(Rollout.joined(stretches), policy.spaces.actions, layout, True)
    outputs, states = unrolled(layout, weights, sequence)
    sequence = with_states(sequence, states)

    def at_once(flat):
        return batch_outputs(layout.unpack(flat), sequence, is_one_sequence)

    np.testing.assert_allclose(jax.jit(at_once)(weights), outputs, atol=1e-5)
    if is_one_sequence:
        found = jax.jit(jax.grad(lambda flat: at_once(flat).sum()))(weights)
        known = jax.jit(jax.grad(lambda flat: unroll(layout.unpack(flat), sequence)[0].sum()))
        np.testing.assert_allclose(found, known(weights), atol=1e-3)


def test_the_compiled_actor_agrees_with_the_plain_one():
    policy = random_policy(describe(Spaced(spaces.Box(-9, 9, (2,)), MIXED)), memory=16)
    actors = PlainActor(policy), JaxActor(policy, 3)
    rng = np.random.default_rng(0)
    for step in range(12):
        seen, resets = rng.normal(size=(3, 2)), (rng.random(3) < 0.2) | (step == 0)
        plain, compiled = (actor.step(seen, resets) for actor in actors)
        np.testing.assert_allclose(compiled, plain, atol=1e-5)
        for actor in actors:
            actor.took(plain + policy.noise(np.random.default_rng(step), 3))
    np.testing.assert_allclose(actors[1].state, actors[0].state, atol=1e-5)


def test_an_action_is_seen_within_its_bounds_and_a_choice_as_a_one():
    encode = action_encoder(describe(Spaced(MIXED, MIXED)).actions)
    assert encode(np.float32([[-7, 3, 2]])).tolist() == [[-5, 1, 0, 0, 1]]


def test_a_refused_observation_leaves_the_memory_as_it_was():
    policy = random_policy(describe(Drift()), memory=8)
    troubled, calm = policy.start(), policy.start()
    for seen in ([0.3], [0.1], [-0.2]):
        assert troubled.act(seen) == calm.act(seen)
        with pytest.raises(fedrac.BadInput, match="NaN"):
            troubled.act([np.nan])
    with pytest.raises(fedrac.BadInput, match="remembers 1 episodes, and not 2"):
        troubled.act([[0.0], [0.0]])
    with pytest.raises(fedrac.BadInput, match=r"policy\.start\(\)"):
        policy.act([0.0])


def test_only_the_new_part_of_correlated_noise_is_scored():
    policy = random_policy(describe(Drift()), memory=8)
    noise = policy.noise(np.random.default_rng(0), 2000, 0.9)
    rollout = GymSimulator(Drift(), 10).collect(policy, noise, 0)
    scored = with_fresh_noise(rollout, noise, 0.9)
    own = (scored.steps.raw_actions - (rollout.steps.raw_actions - noise))[:, 0]
    assert own.std() == pytest.approx(np.exp(policy.log_std[0]), rel=0.05)
    assert abs(np.corrcoef(own[1:], noise[:-1, 0])[0, 1]) < 0.06
    assert np.array_equal(scored.actions_taken, rollout.steps.raw_actions)


def test_a_search_takes_its_actions_over_as_it_could_cancel_a_push():
    policy = random_policy(describe(Drift()), memory=8)
    rng = np.random.default_rng(0)
    simulator = GymSimulator(Drift(), 10)
    rollout = collect_disturbed(simulator, policy, policy.noise(rng, 300), 0, 1.0, rng)
    pushes = abs(rollout.actions_taken - rollout.steps.raw_actions)[:, 0]
    assert 0.2 < rollout.imposed.mean() < 0.8
    np.testing.assert_allclose(pushes, 1.5 * rollout.imposed, atol=1e-5)


def test_it_imitates_an_integral_that_it_is_not_shown(tmp_path, monkeypatch):
    monkeypatch.setattr("fedrac.imitation.learner.EXCHANGES", 250)
    start = {"population.controller": pi, "federation.start": "controller", "ppo.steps": 256}
    start |= {"federation.rounds": 1, "ppo.actor_hidden": [16], "population.clients": 3}
    run = train_here(remembering(Drift, start), tmp_path)
    imitation = load_checkpoint(run.folder / "checkpoint.safetensors").imitation
    assert imitation.error < 0.01 and not imitation.is_poor


def test_a_run_resumes_to_the_same_bits_and_is_personalised(tmp_path):
    whole = train_here(remembering(Drift, {"federation.rounds": 3}), tmp_path / "whole")
    train_here(remembering(Drift, {"federation.rounds": 1}), tmp_path / "parts")
    resume_here(tmp_path / "parts", 3)
    assert_same_arrays(tmp_path / "whole", tmp_path / "parts")
    fedrac.personalise(whole.folder, tmp_path / "own", rounds=1, episodes=6)
    assert fedrac.load_policy(tmp_path / "own", client=0).network.architecture.memory == 8


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy.secure_aggregation": True},
        {"privacy.epsilon": 8.0},
        {"federation.strategy": "fedper"},
        {"federation.local_rollouts": 2, "ppo.noise_correlation": 0.9},
    ],
)
def test_its_cell_learns_beside_other_features(settings, tmp_path):
    fleet = {"population.clients": 4, "federation.clients_per_round": 4, "evaluation.every": 0}
    run = train_here(remembering(Drift, fleet | settings), tmp_path)
    assert not any(line["left_out"] for line in run.metrics)
    weights = fedrac.load_policy(tmp_path, client=0).network.weights
    assert weights["memory/weights"][:8, 0].all()  # these gates begin at 0


def test_a_wider_context_leaves_the_policy_as_it_was(tmp_path):
    told = {"population.context": ["mass"], "ppo.actor_gain": 1, "federation.rounds": 1}
    first = train_here(
        remembering(Drift, told | {"population.vary.mass.uniform": [1, 2]}), tmp_path / "first"
    )
    wider = told | {"population.vary.mass.uniform": [1, 3], "start_from": str(first.folder)}
    wider |= {"ppo.learning_rate": 0}
    second = train_here(remembering(Drift, wider), tmp_path / "second")
    networks = [run.policy.given(mass=1.5).network for run in (first, second)]
    for name, array in networks[0].weights.items():
        np.testing.assert_allclose(networks[1].weights[name], array, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network.memory": 5000}, "network.memory"),
        ({"network.module": "toy_network:Elman"}, "A module keeps its own"),
        ({"diagnostics.every": 1}, "not with network.memory"),
        ({"analysis.learner": "analysed"}, "network.memory is for PPO"),
        ({"federation.learner": "toy_learner:Replaying"}, "network.memory does not work"),
        ({"network.memory": 1024, "ppo.steps": 10**6}, "less network.memory"),
    ],
)
def test_what_does_not_work_with_it_is_refused(settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(remembering(Drift, settings), tmp_path)
