"""Exported ONNX models with memory and images, compared with Python over whole episodes."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import random_policy
from probes import Spaced

from fedrac.core.spaces.images import pixels_of
from fedrac.core.spaces.observations import flatten
from fedrac.models.export.onnx import export_onnx
from fedrac.rollouts.describe import describe, with_images

VECTOR = spaces.Box(-2, 2, (3,))
CAMERA = spaces.Box(0, 255, (3, 37, 22), np.uint8)
GRID = spaces.Box(0, 1, (6, 6, 2), bool)
MASS = [{"name": "mass", "low": 1, "high": 3}]


def session_of(policy, folder):
    export_onnx(policy, folder / "policy.onnx")
    return onnxruntime.InferenceSession(folder / "policy.onnx")


@pytest.mark.parametrize(
    ("observations", "actions", "memory", "more"),
    [
        (VECTOR, VECTOR, 32, {}),
        (VECTOR, spaces.MultiDiscrete([3, 2]), 4, {"context": MASS, "masked": True}),
        (CAMERA, VECTOR, 0, {}),
        (GRID, VECTOR, 8, {}),
        (spaces.Dict(a=CAMERA, b=VECTOR, c=GRID), VECTOR, 16, {"context": MASS}),
    ],
)
def test_whole_episodes_agree(observations, actions, memory, more, tmp_path):
    env = Spaced(observations, actions)
    policy = random_policy(replace(with_images(describe(env), env), **more), memory=memory)
    session = session_of(policy, tmp_path)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    actor = (policy.given(mass=2.5) if policy.needs else policy).start()
    state = np.zeros((1, shapes["state"][1] if memory else 0), np.float32)
    observations.seed(0)
    for step in range(20):
        seen = observations.sample()
        mask = np.array([1, step % 2, 1, 1, 1], bool) if policy.spaces.masked else None
        images = policy.spaces.images
        given = {
            "observations": flatten(policy.spaces.observation, seen)[None],
            "pixels": images and pixels_of(images, seen)[None],
            "context": np.float32([[2.5]]),
            "mask": np.array([mask]),
            "state": state,
        }
        action, valid, *after = session.run(None, {name: given[name] for name in shapes})
        np.testing.assert_allclose(action[0], actor.act(seen, mask=mask), atol=1e-4)
        assert valid.tolist() == [True]
        state = after[0] if memory else state


def test_a_bad_reading_leaves_the_state_as_it_was(tmp_path):
    session = session_of(random_policy(describe(Spaced(VECTOR, VECTOR)), memory=8), tmp_path)
    state = np.full((2, session.get_inputs()[-1].shape[1]), 0.5, np.float32)
    seen = np.float32([[0, 0, np.nan], [0, 0, 0]])
    valid, after = session.run(["valid", "next_state"], {"observations": seen, "state": state})
    assert valid.tolist() == [False, True]
    assert (after == state).all(1).tolist() == [True, False]
