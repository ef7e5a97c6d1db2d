"""Dict and Tuple actions, which may hold both choices and numbers."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import small_on, train_here
from probes import Spaced
from scipy import stats

import fedrac
from fedrac.learners.distributions import distribution_of
from fedrac.models.export.onnx import export_onnx
from fedrac.rollouts.describe import describe
from fedrac.sites.descriptions import decode_spaces, encode_spaces

NUMBER, CHOICE = spaces.Box(10, 20, (1,)), spaces.Discrete(3, start=1)


class Gearbox(gym.Env):
    """Pays 1 for the gear that it shows, less the throttle's distance from 12 + 2 × that gear."""

    observation_space = CHOICE
    action_space = spaces.Dict(gear=CHOICE, pedals=spaces.Tuple([NUMBER]))

    def __init__(self, masked=False):
        self.info = {"action_mask": {}} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(1, 4))
        return self.shown, self.info

    def step(self, action):
        assert action in self.action_space
        miss = abs(action["pedals"][0][0] - 12 - 2 * self.shown) / 5
        return self.shown, float(action["gear"] == self.shown) - miss, True, False, {}


def mechanic():
    return lambda shown: {"gear": shown, "pedals": (np.float32([12 + 2 * shown]),)}


def test_both_parts_are_learned_compared_and_exported(tmp_path):
    settings = {"federation.rounds": 25, "ppo.learning_rate": 0.02, "ppo.epochs": 4}
    settings |= {"population.controller": mechanic, "population.envs_per_client": 2}
    run = train_here(small_on(Gearbox, settings), tmp_path)
    actions = run.policy.act([1, 2, 3])
    assert [action["gear"] for action in actions] == [1, 2, 3]
    assert [action["pedals"][0][0] for action in actions] == pytest.approx([14, 16, 18], abs=0.4)
    assert '"controller": 1.0' in (tmp_path / "best.json").read_text()

    export_onnx(run.policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    seen = {"observations": np.eye(3, dtype=np.float32)}
    gears, throttles = session.run(["actions.gear", "actions.pedals.0"], seen)
    assert gears.tolist() == [1, 2, 3]
    np.testing.assert_allclose(throttles, [action["pedals"][0] for action in actions], rtol=1e-5)


@pytest.mark.parametrize(
    "parts", [[NUMBER, NUMBER], [CHOICE, spaces.MultiBinary(2)], [CHOICE, NUMBER]]
)
def test_any_parts_train_through_a_search_and_reach_a_site(parts, tmp_path, monkeypatch):
    monkeypatch.setattr("fedrac.learners.ppo.search.next_strength", lambda *_: 1.0)
    actions = spaces.Tuple(parts)
    run = train_here(small_on(lambda: Spaced(NUMBER, actions)), tmp_path)
    assert not any(line["left_out"] for line in run.metrics)  # it checks every action
    assert run.policy.act([15], np.random.default_rng(0)) in actions
    described = describe(Spaced(NUMBER, actions))
    assert decode_spaces(encode_spaces(described)) == described


def test_the_parts_are_independent():
    outputs = np.float32([[0.5, 0, np.log(3)]])
    mixed = distribution_of(outputs, np.log(np.float32([2])), (2,), None)
    expected = stats.norm(0.5, 2).logpdf(1.5) + np.log(0.75)
    assert mixed.log_prob(np.float32([[1.5, 1]])) == pytest.approx([expected])
    assert mixed.entropy() == pytest.approx([stats.norm(0, 2).entropy() + stats.entropy([1, 3])])
    other = distribution_of(np.float32([[2.5, 0, 0]]), np.log(np.float32([2])), (2,), None)
    assert mixed.kl(other) == pytest.approx([0.5 + stats.entropy([1, 3], [1, 1])], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population.kwargs.masked": True}, "Action masks do not work with Dict"),
        (
            {"federation.start": "controller", "population.controller": mechanic},
            "with Dict actions",
        ),
        ({"analysis.learner": "analysed"}, "Box or Discrete actions, not Dict"),
    ],
)
def test_what_does_not_work_with_them_is_refused(settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small_on(Gearbox, settings), tmp_path)
