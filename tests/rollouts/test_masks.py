"""Action masks, from the environment to the learner, the policy and its ONNX model."""

import json
import re
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from doors import TAXI, Doors, strict_taxi
from helpers import arrays, assert_same_arrays, random_policy, resume_here, small_on, train_here
from tanks import Switch

import fedrac
from fedrac.models.export.onnx import export_onnx
from fedrac.rollouts.describe import describe
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import BadStep

FAST = {"federation.rounds": 2, "evaluation.sample": True}


def collected(env):
    simulator = GymSimulator(env, 600, masks=True)
    policy = random_policy(simulator.spaces)
    return simulator.collect(policy, policy.noise(np.random.default_rng(0), 12), 0)


@pytest.fixture(scope="module")
def taxi(tmp_path_factory):
    return train_here(small_on("doors:strict_taxi", FAST), tmp_path_factory.mktemp("taxi"))


def test_taxi_takes_no_illegal_action_in_training_or_evaluation(taxi):
    assert not any(line["left_out"] or "eval_left_out" in line for line in taxi.metrics)
    assert 0.3 < taxi.metrics[0]["legal_actions"] < 0.6
    assert taxi.mean_return >= -200  # each illegal pick-up would cost ten


def test_taxi_takes_none_in_a_video(taxi, tmp_path):
    fedrac.evaluate(
        taxi.folder, video=tmp_path / "a.mp4", settings={"evaluation.max_steps": 10}, workers=1
    )
    assert (tmp_path / "a.mp4").stat().st_size


def test_the_saved_policy_and_its_onnx_model_take_the_same_legal_actions(taxi, tmp_path):
    env, policy = gym.make(TAXI).unwrapped, taxi.policy
    states = np.arange(500)
    masks = np.array([env.action_mask(state) for state in states])
    for rng in (np.random.default_rng(0), None):
        actions = policy.act(states, rng, mask=masks)
        assert masks[states, actions].all()
    assert policy.act(7, mask=masks[7]) == actions[7]
    with pytest.raises(fedrac.BadInput, match="trained with action masks"):
        policy.act(states)

    export_onnx(policy, tmp_path / "taxi.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "taxi.onnx")
    inputs = {"observations": np.eye(500, dtype=np.float32), "mask": masks.astype(bool)}
    np.testing.assert_array_equal(session.run(None, inputs)[0], actions)
    assert json.loads(session.get_modelmeta().custom_metadata_map["mask"])[5] == "action == 5"


@pytest.mark.parametrize(
    "settings",
    [
        {"diagnostics.every": 1},
        {"federation.exchanges": 2, "federation.order": "two-stage"},
        {"federation.mode": "pooled"},
    ],
)
def test_the_learner_sees_only_legal_options(tmp_path, settings):
    """With one legal option a choice, there is no entropy, no KL and nothing to learn."""
    settings = FAST | settings | {"population.kwargs.open": 1, "ppo.entropy_bonus": 0.1}
    seen = []
    run = train_here(
        small_on("doors:Doors", settings), tmp_path, lambda _: seen.append(arrays(tmp_path))
    )
    for line in run.metrics:
        assert (line["entropy"], line["kl"], line.get("omega", 0), line["left_out"]) == (
            0,
            0,
            0,
            [],
        )
        assert line["legal_actions"] == pytest.approx(2 / 7)
    np.testing.assert_array_equal(seen[0]["actor"], seen[1]["actor"])
    assert run.policy.spaces.masked


def test_it_learns_the_best_legal_option(tmp_path):
    settings = {"ppo.learning_rate": 0.03, "ppo.gamma": 0, "federation.rounds": 20}
    policy = train_here(small_on("doors:Doors", settings), tmp_path).policy
    masks = [[1, 1, 0, 0, 1, 1, 0], [1, 0, 1, 1, 0, 0, 1], [1, 1, 0, 1, 1, 0, 0]]
    assert policy.act(np.zeros((3, 1)), mask=masks).tolist() == [[11, 2], [12, 3], [11, 1]]


def test_the_references_take_no_illegal_action(taxi):
    scored = fedrac.evaluate(
        taxi.folder, settings={"population.controller": "doors:last_legal"}, workers=1
    )
    assert scored["references"].keys() == {"random", "untrained", "controller"}
    assert all(each["clients"] == 4 for each in scored["comparisons"].values())


def test_a_controller_that_takes_an_illegal_action_is_refused(tmp_path):
    with pytest.raises(fedrac.BadInput, match="action 5 is one that the action mask forbids"):
        train_here(small_on(TAXI, {"population.controller": lambda: lambda _: 5}), tmp_path)


@pytest.mark.parametrize("style", ["method", "parts", "both"])
def test_each_way_to_give_a_mask_gives_the_same(style):
    plain, styled = (collected(gym.Wrapper(Doors(style=each))) for each in ("info", style))
    np.testing.assert_array_equal(plain.masks, styled.masks)
    assert (plain.masks.sum(1) == 4).all()


def test_a_step_without_a_mask_allows_everything_and_an_end_need_allow_nothing():
    assert collected(Doors(style="steps")).masks.sum(1).tolist() == [7, 4, 4, 4] * 3


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ([1, 1, 1], "one value for each of 7 options, or arrays of [3, 4]"),
        (([1, 1, 1, 1], [1, 1, 1]), "one value for each of 7"),
        ("1111111", "one value for each of 7"),
        ([0, 1, 2, 3, 4, 5, 6], "only 1 or True"),
        ([1, 1, 1, 1, 1, 1, np.nan], "only 1 or True"),
        ([1, 1, 1, 0, 0, 0, 0], "allows no option of choice 1"),
        (np.ones((2, 7)), ""),
    ],
)
def test_a_bad_mask_is_refused_in_training_and_in_acting(mask, words):
    with pytest.raises(BadStep if "allows" in words else fedrac.BadInput) as refusal:
        collected(Doors(fixed=mask))
    assert words in str(refusal.value)
    with pytest.raises(fedrac.BadInput, match=f"The mask .*{re.escape(words)}"):
        random_policy(describe(Doors())).act([0.0], mask=mask)


def test_continuous_actions_take_no_mask():
    with pytest.raises(fedrac.BadInput, match="continuous"):
        random_policy(describe(gym.make("Pendulum-v1"))).act([0, 0, 0], mask=[1])


def test_a_run_that_was_stored_without_the_setting_goes_on_without_masks(tmp_path):
    config = partial(small_on, TAXI)
    off = {"population.action_masks": False}
    whole = train_here(config(FAST | off), tmp_path / "whole")
    old = train_here(config(FAST | off | {"federation.rounds": 1}), tmp_path / "old").folder
    text = (old / "config.toml").read_text()
    (old / "config.toml").write_text(text.replace("action_masks = false\n", ""))
    assert_same_arrays(resume_here(old, 2).folder, whole.folder)
    assert "legal_actions" not in whole.metrics[0] and not whole.policy.spaces.masked


def test_the_strict_taxi_does_object():
    (env := strict_taxi()).reset(seed=0)
    with pytest.raises(AssertionError, match="illegal"):
        env.step(5)


def test_a_model_with_a_context_and_masks_describes_and_takes_all_three_inputs(tmp_path):
    settings = {"population.vary.open.values": [1, 2], "population.context": ["open"]}
    settings |= {"population.clients": 2, "federation.clients_per_round": 2}
    policy = train_here(small_on("doors:Doors", FAST | settings), tmp_path).policy
    export_onnx(policy, tmp_path / "doors.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "doors.onnx")
    facts = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["columns"], facts["context"][0]["name"]) == (["observation[0]"], "open")
    assert facts["mask"][2:4] == ["action[0] == 12", "action[1] == 0"]
    assert (facts["observation_space"]["shape"], facts["action_space"]["sizes"]) == ([1], [3, 4])
    mask = np.array([[0, 1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, 0, 1]], bool)
    seen, told = np.zeros((2, 1), np.float32), np.ones((2, 1), np.float32)
    [actions] = session.run(["actions"], {"observations": seen, "context": told, "mask": mask})
    assert actions.tolist() == [[11, 2], [10, 3]]
    assert (
        policy.given(open=1).act(seen, mask=(mask[:, :3], mask[:, 3:])).tolist() == actions.tolist()
    )


@pytest.mark.parametrize("kind", [property, lambda method: method(None)])
def test_action_masks_may_be_a_property_or_an_attribute(tmp_path, kind):
    class Slip(Switch):
        action_masks = kind(lambda self: [True, True, False])

    run = train_here(small_on(Slip, {"federation.rounds": 1}), tmp_path)
    assert run.metrics[0]["legal_actions"] <= 2 / 3 + 1e-6 and run.policy.spaces.masked
