"""A site ends with its own best policy, which is the one that was scored for it."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import TESTS

import fedrac
from fedrac.imitation import learner
from fedrac.sites.site_store import Output
from fedrac.store.checkpoint import load_checkpoint


class Dial(gym.Env):
    """Every episode is the same, so a policy always earns the same."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(0, 10, (1,))

    def __init__(self, target):
        self.target = target

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([self.target]), {}

    def step(self, action):
        self.steps += 1
        reward = -abs(float(action[0]) - self.target)
        return np.float32([self.target + self.steps]), reward, False, self.steps == 8, {}


class OwnHead(fedrac.FedAvg):
    def personal_parts(self):
        return ["1/biases"] if self.scope.network == "actor" else []


class OwnStart(fedrac.FedAvg):
    def starting_weights(self, weights, client, memory):
        return weights + (client + 1) / 8


def earned(policy, target):
    env, total = Dial(target), 0.0
    observation, _ = env.reset()
    for _ in range(8):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    return total


def dial(target):
    return {"population.env": Dial, "population.kwargs": {"target": target}}


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.strategy": OwnHead},
        {"federation.strategy": OwnStart},
        {"federation.statistics": "per-client"},
        {
            "population.context": ["target"],
            "population.context_ranges": {"target": {"uniform": [0, 10]}},
        },
    ],
    ids=["personal parts", "starting weights", "per-client statistics", "context"],
)
def test_a_sites_out_earns_what_was_scored_for_it(world, settings):
    run = world.serve(2, settings | {"evaluation.every": 1, "ppo.learning_rate": 0.03})
    targets = 2.0, 9.0
    sites = [world.site_here(n, dial(x), world.folder / f"{n}") for n, x in enumerate(targets)]
    run.result(200)
    scored = json.loads((world.run / "best.json").read_text())["clients"]
    for site, target, client in zip(sites, targets, scored, strict=True):
        policy = fedrac.load_policy(site.result(200))
        assert earned(policy, target) == pytest.approx(client["return"], rel=1e-5)


def test_a_site_ends_with_the_best_policy_unless_it_asks_for_the_last(world):
    """The valve is at 2.5 after round 1 and 1.25 higher after each other, so round 2 is best."""
    settings = {"federation.strategy": "tanks:UpThenDown", "import_path": str(TESTS)}
    settings |= {"evaluation.every": 1, "federation.rounds": 4}
    run = world.serve(2, settings)
    best = world.site_here(0, dial(3.75), world.folder / "best")
    last = world.site_here(1, dial(3.75), world.folder / "last", last=True)
    run.result(200)
    assert fedrac.load_policy(best.result(200)).act([0]) == pytest.approx([3.75])
    assert fedrac.load_policy(last.result(200)).act([0]) == pytest.approx([6.25])
    for folder in (world.folder / "best-site-0", world.folder / "last-site-1"):
        assert fedrac.load_policy(folder).act([0]) == pytest.approx([3.75])
        assert fedrac.load_policy(folder / "last.safetensors").act([0]) == pytest.approx([6.25])


def test_a_sites_checkpoint_says_how_the_run_began_from_a_controller(world, monkeypatch):
    def imitation_in(path):
        return load_checkpoint(path / "checkpoint.safetensors").imitation

    monkeypatch.setattr(learner, "EXCHANGES", 10)
    settings = {"federation.start": "controller", "federation.rounds": 1}
    run = world.serve(1, settings)
    world.site_here(0, {"population.controller": "tanks:offset"}, world.folder / "a").result(200)
    began = imitation_in(first := run.result(200).folder)
    kept = imitation_in(world.folder / "a-site-0")
    assert kept == began._replace(own_return=None, controller_return=None)

    world.run = world.folder / "continued"
    run = world.serve(1, settings | {"start_from": str(first)})
    world.site_here(0, {"population.controller": "tanks:offset"}, world.folder / "b").result(200)
    assert (
        imitation_in(world.folder / "b-site-0").scale == imitation_in(run.result(200).folder).scale
    )


def test_a_default_out_that_another_site_writes_too_is_given_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "site-1").mkdir()
    out = Output(None)
    out.open()
    out.write(b"own", folder)
    (tmp_path / "policy.safetensors").write_bytes(b"another site's")
    out.write(b"own, later", folder)
    assert (tmp_path / "policy.safetensors").read_bytes() == b"another site's"
    assert out.path == folder / "policy.safetensors" and out.path.read_bytes() == b"own, later"
