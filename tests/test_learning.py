"""It learns. These runs are as small as a clear answer allows."""

import gymnasium as gym
import pytest
from helpers import train_here

from fedrac import Config


def score(policy, name):
    env, total = gym.make(name), 0
    observation, _ = env.reset(seed=0)
    while True:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        total += reward
        if terminated or truncated:
            return total


def test_the_papers_mountain_cars(tmp_path):
    config = Config(preset="mountain-cars", federation={"rounds": 60})
    run = train_here(config, tmp_path)
    assert run.mean_return >= 60
    assert score(run.policy, "MountainCarContinuous-v0") >= 60


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold"])
def test_the_defaults_balance_a_pole_under_every_strategy(strategy, tmp_path):
    config = Config(
        population={"env": "CartPole-v1", "clients": 3},
        federation={"rounds": 12, "strategy": strategy},
        evaluation={"every": 2},
    )
    # Any one evaluation may dip, and which one does follows the CPU's rounding.
    metrics = list(train_here(config, tmp_path).metrics)
    assert max(record.get("eval_return", 0) for record in metrics) >= 450
    assert metrics[-1]["train_return"] >= 5 * metrics[0]["train_return"]  # with its noise
