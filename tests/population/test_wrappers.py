"""Wrappers that the settings put round each environment."""

import gymnasium as gym
import numpy as np
import onnx
import pytest
from helpers import resume_here, small, small_on, train_here

import fedrac
from fedrac.backends.dask.bundle import Bundle
from fedrac.config import load_config
from fedrac.models.export.onnx import export_onnx
from fedrac.population.factory import make_env
from fedrac.sites.settings import decode_settings, encode_settings
from fedrac.study.identity import contents_of

STACK = {"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 3}
BONUS = """
import gymnasium
def bonus(env, worth): return gymnasium.wrappers.TransformReward(env, lambda reward: worth)
"""


def wrapped(*wrappers):
    return small_on("Pendulum-v1", {"population.wrappers": wrappers})


def test_they_are_applied_in_order_and_a_list_becomes_the_tuple_or_array_that_is_wanted():
    reshape = {"name": gym.wrappers.ReshapeObservation, "shape": [9, 1]}
    assert make_env(wrapped(STACK, reshape), {}).reset(seed=0)[0].shape == (9, 1)
    rescale = {"name": gym.wrappers.RescaleAction, "min_action": [0], "max_action": [3]}
    assert make_env(wrapped(rescale), {}).action_space == gym.spaces.Box(0, 3, (1,))


def test_the_car_is_wrapped_too_and_its_policy_records_how(tmp_path):
    train_here(small({"population.wrappers": [STACK], "federation.rounds": 1}), tmp_path)
    policy = resume_here(tmp_path, 2).policy
    assert policy.wrappers == [STACK]
    assert policy.act(np.zeros((3, 2))).shape == (1,)
    with pytest.raises(fedrac.BadInput, match=r"must apply too: gymnasium\.wrappers:FrameStack"):
        policy.act(np.zeros(2))
    export_onnx(policy, tmp_path / "car.onnx")
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "car.onnx").metadata_props}
    assert "FrameStackObservation" in metadata["wrappers"]
    assert metadata["columns"].startswith('["observation[0, 0]", "observation[0, 1]", "obs')


def test_the_users_own_is_found_sent_to_dask_and_counted_in_a_study(tmp_path):
    (module := tmp_path / "extras.py").write_text(BONUS)
    (tmp_path / "run.toml").write_text(
        '[population]\nenv = "Pendulum-v1"\nwrappers = [{ name = "extras:bonus", worth = 7 }]'
    )
    config = load_config(tmp_path / "run.toml")
    (env := make_env(config, {})).reset()
    assert env.step([0])[1] == 7
    (bundle := Bundle()).add_environment(config, [{}])
    assert list(bundle.files.values()) == [BONUS.encode()]
    before = contents_of(config, [{}])
    module.write_text(BONUS.replace(": worth", ": -worth"))
    assert contents_of(config, [{}]) != before


def test_none_travels_to_a_site():
    assert b"gymnasium" not in (body := encode_settings(wrapped(STACK), 0))
    own = wrapped("own:Wrapper", STACK)
    assert decode_settings(body, own)[1].population.wrappers == own.population.wrappers
    with pytest.raises(fedrac.BadInput, match="not a coordinator's to set"):
        decode_settings(b'{"client": 0, "settings": {"population.wrappers": ["a:b"]}}', wrapped())


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("FrameStackObservation", 'should be "module:Name"'),
        ({"stack_size": 3}, 'should be "module:Name"'),
        (lambda env: env, "cannot be imported"),
        (STACK | {"stack_size": object()}, "should be finite numbers"),
        ("gymnasium.wrappers:FrameStack", "Did you mean 'FrameStackObservation'"),
        (STACK | {"size": 3}, r"(?s)FrameStackObservation failed.*'size'"),
        ("pprint:pformat", "not an environment"),
    ],
)
def test_a_bad_one_is_named(wrapper, words):
    with pytest.raises(fedrac.BadInput, match=words):
        make_env(wrapped(wrapper), {})
