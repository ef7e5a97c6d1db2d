"""The exported C header, compiled and compared with Python."""

import ctypes
import subprocess
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import cli, random_policy, small_on, train_here
from hidden import Spot
from probes import Spaced

import fedrac
from fedrac.models.export.c_header import export_c
from fedrac.models.networks import Normaliser
from fedrac.rollouts.describe import describe, with_images

STRICT = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]
UNTOUCHED = 12345.0
VECTOR = spaces.Box(-9, 9, (3,))


def compiled(header, inputs=1, reading=np.float32):
    """A function from the header's input arrays to (failed, action)."""
    arguments = [f"a{n}" for n in range(inputs + 1)]
    source = header.with_suffix(".c")
    source.write_text(
        f'#include "{header.name}"\n'
        f"static {header.stem}_state state;\n"
        f"int size = {header.stem.upper()}_ACTION_SIZE;\n"
        f"void reset(void) {{ {header.stem}_reset(&state); }}\n"
        f"int act({', '.join(f'void *{a}' for a in arguments)})\n"
        f"{{ return {header.stem}_act(&state, {', '.join(arguments)}); }}\n"
    )
    shared = header.with_suffix(".so")
    subprocess.run([*STRICT, "-shared", "-fPIC", source, "-o", shared, "-lm"], check=True)
    library = ctypes.CDLL(str(shared))
    library.reset()

    def act(observation, *others):
        action = np.full(ctypes.c_int.in_dll(library, "size").value, UNTOUCHED, np.float32)
        arrays = [np.array(observation, reading), *map(np.float32, others), action]
        return library.act(*(ctypes.c_void_p(array.ctypes.data) for array in arrays)), action

    act.reset = library.reset
    return act


def in_c(policy, folder, **options):
    export_c(policy, folder / "policy.h")
    return compiled(folder / "policy.h", **options)


def policy_on(observations, actions, memory=0, **more):
    return random_policy(replace(describe(Spaced(observations, actions)), **more), memory=memory)


def numbers_in(action):
    parts = action.values() if isinstance(action, dict) else action
    if isinstance(action, dict | tuple):
        return np.concatenate([numbers_in(part) for part in parts])
    return np.ravel(action)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"ppo.activation": "tanh"}),
        ("CartPole-v1", {"ppo.actor_hidden": [8, 5, 9]}),
        ("Pendulum-v1", {"network.memory": 16}),
    ],
)
def test_whole_episodes_agree(env, settings, tmp_path):
    run = train_here(small_on(env, settings | {"ppo.actor_gain": 1}), tmp_path / "run")
    result = cli("export", run.folder, "--c", tmp_path / "pole.h")
    assert (result.returncode, result.stdout) == (0, f"{tmp_path / 'pole.h'}\n")
    act = compiled(tmp_path / "pole.h")
    env = gym.make(env)
    for seed in range(3):
        observation, _ = env.reset(seed=seed)
        actor = run.policy.start()
        act.reset()
        ended = False
        while not ended:
            failed, action = act(observation)
            assert not failed
            np.testing.assert_allclose(action, np.ravel(actor.act(observation)), atol=1e-5)
            action = action.astype(env.action_space.dtype).reshape(env.action_space.shape)[()]
            observation, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated


@pytest.mark.parametrize("memory", [0, 64])
def test_every_kind_of_action_agrees_and_stays_in_its_bounds(memory, tmp_path):
    low, high = np.array([-np.inf, 3, 0.1, -np.inf]), np.array([np.inf, np.inf, 0.3, -2])
    actions = spaces.Dict(
        gears=spaces.MultiDiscrete([[2, 4]], start=[[5, -1]]),
        rest=spaces.Tuple((spaces.Box(low, high, dtype=np.float64), spaces.MultiBinary(2))),
        steps=spaces.Box(0, 5, (2,), np.int64),
    )
    observations = spaces.Dict({"*/ #error ??/": VECTOR, "é/*": spaces.Discrete(3)}, seed=0)
    policy = policy_on(observations, actions, memory)
    actor = policy.start()
    act = in_c(policy, tmp_path)
    for observation in (observations.sample() for _ in range(200)):
        _, action = act(spaces.flatten(observations, observation))
        np.testing.assert_allclose(action, numbers_in(actor.act(observation)), atol=2e-5)
        assert (low <= action[2:6]).all() and (action[2:6] <= high).all()


@pytest.mark.parametrize("reading", [np.nan, np.inf, -np.inf])
def test_a_reading_that_is_not_finite_gives_no_action(reading, tmp_path):
    failed, action = in_c(policy_on(VECTOR, VECTOR), tmp_path)([0, 0, reading])
    assert failed and (action == UNTOUCHED).all()


def test_a_context_and_a_mask_are_arguments_in_that_order(tmp_path):
    context = [
        {"name": "mass", "low": 1, "high": 100, "log": True},
        {"name": "kind", "categories": ["a", "b", "c"]},
        {"name": "tilt", "low": -3.0, "high": -1.0},
    ]
    policy = policy_on(VECTOR, spaces.MultiDiscrete([4, 3]), context=context, masked=True)
    act = in_c(policy, tmp_path, inputs=3)
    rng = np.random.default_rng(0)
    for _ in range(200):
        seen, mask = rng.normal(size=3), rng.random(7) < 0.6
        mask[[rng.integers(4), 4 + rng.integers(3)]] = True
        mass, kind, tilt = rng.uniform(1, 100), rng.integers(3), rng.uniform(-3, -1)
        expected = policy.given(mass=mass, kind="abc"[kind], tilt=tilt).act(seen, mask=mask)
        assert act(seen, [mass, kind, tilt], mask)[1].tolist() == expected.tolist()
    for values in ([0, 0, -2], [5, 3, -2], [5, 0.5, -2], [5, 0, 1.1], [np.nan, 0, -2]):
        assert act(seen, values, mask)[0]
    for mask in ([1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1, np.nan]):
        failed, action = act(seen, [5, 0, -2], mask)
        assert failed and (action == UNTOUCHED).all()


def test_memory_takes_a_context_and_a_mask_and_outlasts_a_failed_step(tmp_path):
    context = [{"name": "tilt", "low": -3.0, "high": -1.0}]
    policy = policy_on(VECTOR, spaces.MultiDiscrete([4, 3]), 4, context=context, masked=True)
    act = in_c(policy, tmp_path, inputs=3)
    actor = policy.given(tilt=-1.5).start()
    rng = np.random.default_rng(0)
    for _ in range(100):
        seen, mask = rng.normal(size=3), np.append(rng.permutation([0, 1, 1, 0]), [1, 1, 1])
        assert act(seen, [-1.5], mask)[1].tolist() == actor.act(seen, mask=mask).tolist()
        assert act(-seen, [-1.5], [1, 1, 1, 1, 0, 0, 0])[0]


def test_images_are_refused(tmp_path):
    with pytest.raises(fedrac.BadInput, match="no convolutions"):
        export_c(random_policy(with_images(describe(Spot()), Spot())), tmp_path / "policy.h")


def test_a_reading_that_needs_doubles_gets_them(tmp_path, caplog):
    clock = Normaliser.of(np.full(3, 1.7e9), np.ones(3), 5.0)
    policy = replace(policy_on(VECTOR, VECTOR), normalise=clock)
    seen = 1.7e9 + np.array([0.25, -1, 2])
    _, action = in_c(policy, tmp_path, reading=np.float64)(seen)
    np.testing.assert_allclose(action, policy.act(seen), atol=1e-4)
    assert "as doubles" in caplog.text


def test_it_refuses_to_be_compiled_without_its_checks(tmp_path):
    export_c(policy_on(VECTOR, VECTOR), tmp_path / "policy.h")
    command = ["cc", "-ffast-math", "-fsyntax-only", tmp_path / "policy.h"]
    assert "-fno-finite-math-only" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_files_name_must_suit_c(tmp_path):
    with pytest.raises(fedrac.BadInput, match="'2 tanks' cannot begin a name"):
        export_c(policy_on(VECTOR, VECTOR), tmp_path / "2 tanks.h")
    export_c(policy_on(VECTOR, VECTOR), tmp_path / "two-tanks.h")
    assert "int two_tanks_act(" in (tmp_path / "two-tanks.h").read_text()


@pytest.mark.parametrize(("correction", "memory"), [(0.3, 0), (0.3, 8), (None, 0)])
def test_a_bounded_policy_takes_the_controllers_action(correction, memory, tmp_path):
    actions = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    policy = replace(policy_on(VECTOR, actions, memory, correction=correction), bound=0.1)
    actor = policy.start()
    act = in_c(policy, tmp_path, inputs=2)
    rng = np.random.default_rng(0)
    gaps = []
    for _ in range(200):
        seen, given = np.float32(rng.normal(size=3)), np.float32(rng.uniform(-1, 11, 2))
        failed, action = act(seen, given)
        assert not failed
        np.testing.assert_allclose(action, actor.act(seen, controller_action=given), atol=2e-5)
        gaps.append(abs(action - given.clip(actions.low, actions.high)))
    assert np.max(gaps, 0) == pytest.approx([0.5, 0.1], abs=1e-5)
    failed, action = act(seen, [1, np.inf])
    assert failed and (action == UNTOUCHED).all()
