import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import small, small_on, train_here
from probes import Spaced
from scipy import special

import fedrac
from fedrac.core.arrays import load_arrays, save_arrays
from fedrac.core.spaces.observations import flatten
from fedrac.models.export.onnx import export_onnx
from fedrac.models.policy_file import FORMAT_VERSION
from fedrac.rollouts.actors import fastest_actor
from fedrac.rollouts.describe import describe
from fedrac.store.folder import RunFolder, policy_in

VECTOR, BINARY = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)
NESTED = spaces.Dict(
    z=spaces.Tuple((spaces.Discrete(3, start=5), spaces.Box(0, 255, (2, 2), np.uint8))),
    a=spaces.Dict(
        flags=spaces.MultiBinary(2), grid=spaces.MultiDiscrete([[2, 3]], start=[[1, -1]])
    ),
)
OBSERVATIONS = [
    NESTED,
    spaces.Discrete(4, start=-2),
    spaces.Tuple((BINARY, BINARY)),
    spaces.Box(-1, 1, ()),
    spaces.Text(4, charset="0123abcd"),  # older Gymnasiums order a set differently in each process
    spaces.OneOf((VECTOR, BINARY)),
]
ACTIONS = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 4], [3, 2]], start=[[5, -1], [0, 0]], dtype=np.int32),
    spaces.MultiBinary([2, 2]),
    spaces.Box(
        np.array([-np.inf, 3, 0.1, -np.inf]), np.array([np.inf, np.inf, 0.3, -2]), dtype=np.float64
    ),
    spaces.Box(10, 1000, (2, 1)),
    spaces.Box(0, 5, (2,), np.int64),
]


@pytest.mark.parametrize(("observations", "actions"), list(zip(OBSERVATIONS, ACTIONS, strict=True)))
def test_every_space_trains_loads_and_exports(observations, actions, tmp_path):
    config = small_on(
        lambda: Spaced(observations, actions), {"ppo.actor_gain": 2, "federation.rounds": 1}
    )
    run = train_here(config, tmp_path)
    assert not run.metrics[0]["left_out"]  # the environment checks every action it gets

    policy = fedrac.load_policy(tmp_path)
    observations.seed(0)
    seen = [observations.sample() for _ in range(20)]
    singly = [policy.act(observation) for observation in seen]
    assert all(actions.contains(action) for action in singly)
    np.testing.assert_allclose(policy.act(seen), singly, rtol=1e-5)

    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    flat = np.array([spaces.flatten(observations, observation) for observation in seen], np.float32)
    exported = session.run(None, {session.get_inputs()[0].name: flat})[0]
    assert exported.dtype == actions.dtype
    np.testing.assert_allclose(exported, singly, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("space", OBSERVATIONS)
def test_flattening_agrees_with_gymnasiums_also_when_stacked(space):
    space.seed(1)
    seen = [space.sample() for _ in range(3)]
    stacked = concatenate(space, seen, create_empty_array(space, 3))
    expected = np.array([spaces.flatten(space, observation) for observation in seen], np.float32)
    description = describe(Spaced(space, BINARY)).observation
    np.testing.assert_array_equal(flatten(description, seen[0]), expected[0])
    np.testing.assert_array_equal(flatten(description, stacked), expected)


@pytest.fixture(scope="module")
def cars(tmp_path_factory):
    return train_here(small({"ppo.actor_gain": 1}), tmp_path_factory.mktemp("cars")).folder


def test_a_new_process_acts_as_the_trainer_does_with_numpy_alone(cars):
    seen = np.array([[-0.5, 0.01], [0.3, -0.06], [50, 50]], np.float32)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "gymnasium", "pydantic", "scipy", "platformdirs"]))
import fedrac
print(fedrac.load_policy({str(cars)!r}).act({seen.tolist()}).tolist())
"""
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    folder = RunFolder(cars)
    trainer = fastest_actor(
        policy_in(folder.read_config(), folder.read_state(folder.read_config()))
    )
    np.testing.assert_allclose(loaded, [[*trainer.step(row, True)] for row in seen], atol=1e-5)


@pytest.mark.parametrize("observation", [[1, 2, 3], [np.nan, 0], {"a": 1}, None])
def test_an_observation_that_does_not_fit_is_refused(cars, observation):
    with pytest.raises(fedrac.BadInput, match="observation"):
        fedrac.load_policy(cars).act(observation)


def test_a_file_whose_spaces_do_not_fit_its_network_is_refused(cars, tmp_path):
    arrays, facts = load_arrays(cars / "policy.safetensors", "policy", FORMAT_VERSION)
    facts["spaces"]["observation"] = {"kind": "os:system"}
    save_arrays(tmp_path / "policy.safetensors", arrays, "policy", FORMAT_VERSION, facts)
    with pytest.raises(fedrac.BadInput, match="damaged"):
        fedrac.load_policy(tmp_path)
    with pytest.raises(fedrac.BadInput, match="not a fedrac policy"):
        fedrac.load_policy(cars / "checkpoint.safetensors")


def test_noise_on_scores_samples_the_softmax():
    actions = describe(Spaced(VECTOR, spaces.Discrete(3))).actions
    scores = np.array([0.0, 1.0, 2.0])
    drawn = actions.decode(scores + actions.noise(np.random.default_rng(0), 20_000, 0))
    assert np.bincount(drawn) / len(drawn) == pytest.approx(special.softmax(scores), abs=0.01)


def test_correlated_noise_is_still_standard_normal():
    actions = describe(gym.make("Pendulum-v1")).actions
    noise = actions.noise(np.random.default_rng(0), 200_000, 0.9)[:, 0]
    assert noise.std() == pytest.approx(1, abs=0.02)
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("observations", "actions", "name"),
    [
        (spaces.Sequence(BINARY), BINARY, "Sequence observations"),
        (VECTOR, spaces.Tuple([spaces.Text(3)]), "Text actions"),
    ],
)
def test_other_spaces_are_refused_by_name(observations, actions, name, tmp_path):
    with pytest.raises(fedrac.BadInput, match=name):
        train_here(small_on(lambda: Spaced(observations, actions)), tmp_path)
