"""Images in an observation: their encoder, and the bytes that they stay until a minibatch."""

import gc
import tracemalloc
import weakref

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import random_policy, small_on, train_here
from hidden import Spot
from probes import Spaced
from scipy.signal import correlate

import fedrac
from fedrac.learners.inputs import next_observations_of, observations_of
from fedrac.models.convolution import Convolution
from fedrac.models.passes import batch_outputs
from fedrac.rollouts.describe import describe, with_images
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import Rollout
from fedrac.sites.descriptions import decode_spaces, encode_spaces

pytestmark = pytest.mark.usefixtures("no_workers")

LEARNS = {"federation.rounds": 12, "ppo.actor_hidden": [16], "ppo.learning_rate": 0.01}
LEARNS |= {"ppo.epochs": 6, "evaluation.episodes": 10}


def spaces_of(env):
    return with_images(describe(env), env)


@pytest.mark.parametrize(
    ("kwargs", "settings"),
    [
        ({}, {"population.envs_per_client": 2}),
        ({"side": 18, "sign": True, "once": True}, {"network.memory": 16}),
    ],
)
def test_a_policy_learns_from_pixels_and_acts_from_its_file(kwargs, settings, tmp_path):
    run = train_here(small_on(Spot, LEARNS | settings | {"population.kwargs": kwargs}), tmp_path)
    assert run.mean_return > 2.7  # of 3
    env = Spot(**kwargs)
    earned = 0
    for seed in range(10):
        actor = fedrac.load_policy(tmp_path).start()
        observation, _ = env.reset(seed=seed)
        for _ in range(3):
            observation, reward, *_ = env.step(actor.act(observation))
            earned += reward
    assert earned >= 27


@pytest.mark.parametrize(
    ("shape", "dtype", "grid"),
    [
        ((64, 48, 3), np.uint8, (64, 48, 3)),
        ((3, 64, 48), np.uint8, (64, 48, 3)),
        ((4, 20, 20, 3), np.uint8, (20, 20, 12)),
        ((10, 10, 12), bool, (10, 10, 12)),
        ((12, 10, 10), bool, (10, 10, 12)),
        ((30, 40), np.uint8, (30, 40, 1)),
        ((30, 40), np.float32, None),
        ((4, 128), np.uint8, None),
        ((128,), np.uint8, None),
    ],
)
def test_an_image_is_a_grid_of_bytes(shape, dtype, grid):
    found = spaces_of(Spaced(spaces.Box(0, 1, shape, dtype), spaces.Discrete(2)))
    assert [image.grid for image in found.images] == ([grid] if grid else [])
    assert found.observation_size + found.pixels == np.prod(shape)
    assert decode_spaces(encode_spaces(found)) == found


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (4, 4)])
def test_a_layer_is_a_convolution_that_leaves_no_pixel_out(window, stride):
    rng = np.random.default_rng(0)
    grid, weights = rng.normal(size=(10, 7, 2)), rng.normal(size=(window, window, 2))
    layer = Convolution("", grid.shape, (window, window), (stride, stride))
    padded = np.pad(grid, [(0, stride - 1), (0, stride - 1), (0, 0)])
    known = correlate(padded, weights, "valid")[::stride, ::stride, 0]
    np.testing.assert_allclose(layer.windows(grid[None])[0] @ weights.ravel(), known, atol=1e-9)


def collected(env, *lengths):
    policy = random_policy(spaces_of(env))
    simulator = GymSimulator(env, 10, spaces=policy.spaces)
    rng = np.random.default_rng(0)
    return policy, [simulator.collect(policy, policy.noise(rng, steps), 0) for steps in lengths]


def test_each_step_has_its_true_next_image():
    _, parts = collected(Spot(once=True), 4, 5)
    rollout = Rollout.joined(parts)
    assert (rollout.pixels.max(1) == [200, 20, 20] * 3).all()
    assert (next_observations_of(rollout, np.arange(9)).pixels == 20).all()


def test_a_long_rollout_passes_in_parts_to_the_same_outputs():
    policy, (rollout,) = collected(Spot(sign=True), 300)
    seen = observations_of(rollout)
    outputs = jax.jit(batch_outputs)(policy.network, seen)
    np.testing.assert_allclose(outputs, policy.network(seen), atol=1e-4)


def test_collecting_takes_under_three_bytes_for_a_pixel():
    collected(Spot(64), 1)
    tracemalloc.start()
    _, (rollout,) = collected(Spot(64), 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rollout.pixels.dtype == np.uint8 and peak < 3 * rollout.pixels.size


def test_a_round_lets_go_of_the_last_rounds_pixels_before_it_collects(tmp_path, monkeypatch):
    earlier = []
    still_held = []
    collect = GymSimulator.collect

    def watched(*arguments):
        gc.collect()
        still_held.append(sum(pixels() is not None for pixels in earlier))
        rollout = collect(*arguments)
        earlier.append(weakref.ref(rollout.pixels))
        return rollout

    monkeypatch.setattr(GymSimulator, "collect", watched)
    alone = {"population.clients": 1, "federation.clients_per_round": 1, "evaluation.every": 0}
    train_here(small_on(Spot, alone | {"federation.exchanges": 2}), tmp_path)
    assert len(still_held) >= 3 and not any(still_held)


def test_a_policy_takes_batches_and_refuses_what_is_no_such_image():
    env = Spot(sign=True)
    policy = random_policy(spaces_of(env))
    seen = [env.reset(seed=seed)[0] for seed in range(20)]
    stacked = {key: np.array([each[key] for each in seen]) for key in seen[0]}
    actions = [policy.act(each) for each in seen]
    assert policy.act(seen).tolist() == policy.act(stacked).tolist() == actions
    for camera in (seen[0]["camera"] / 255, seen[0]["camera"].T, np.full((8, 8, 3), np.nan)):
        with pytest.raises(fedrac.BadInput, match="does not fit the policy"):
            policy.act({"camera": camera, "sign": 0})


def looker():
    return lambda image: int(image[0, :, 0].argmax() >= 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy.secure_aggregation": True},
        {"privacy.epsilon": 8.0},
        {"population.controller": looker, "federation.start": "controller", "ppo.twins": True},
        {"population.vary.once.values": [False, True], "population.context": ["once"]},
    ],
)
def test_an_image_alone_trains_beside_other_features(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("fedrac.imitation.learner.EXCHANGES", 3)
    fleet = {"population.clients": 4, "federation.clients_per_round": 4, "federation.rounds": 2}
    run = train_here(small_on(Spot, LEARNS | fleet | settings), tmp_path)
    assert not any(line["left_out"] for line in run.metrics)
    assert run.policy.network.weights["image0.window/biases"].any()


def test_pixels_can_be_readings_as_they_are_in_an_older_run(tmp_path):
    run = train_here(small_on(Spot, {"network.images": False}), tmp_path / "old")
    assert run.policy.layers[0][0].shape[1] == 8 * 8 * 3
    with pytest.raises(fedrac.BadInput, match=r"set network\.images = false"):
        train_here(small_on(Spot, {"start_from": str(run.folder)}), tmp_path / "new")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population.kwargs.side": 600}, "1,080,000 bytes, and the limit is 1,000,000"),
        ({"diagnostics.every": 1}, "does not work with images"),
    ],
)
def test_what_does_not_work_with_them_is_refused(settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small_on(Spot, settings), tmp_path)
