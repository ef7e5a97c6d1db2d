"""The default learner: its pacing, its search for a reward, and who keeps plain PPO."""

import numpy as np
import pytest
from helpers import (
    TESTS,
    arrays,
    assert_same_arrays,
    resume_here,
    small_on,
    train_here,
)

import fedrac
from fedrac.backends.local import make_host
from fedrac.config import PPO, load_config
from fedrac.core.moments import Statistics
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.noise import capped
from fedrac.federation.scope import weighted_mean
from fedrac.federation.tasks import Train
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.ppo.pacing import adapted_beta, braked_beta, shortened, stake
from fedrac.learners.ppo.search import next_strength
from fedrac.learners.protocol import RoundMetrics
from fedrac.learners.registry import learner_for, policy_of
from fedrac.presets import preset_names
from fedrac.rollouts.simulator import open_simulator
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve

CAR = "fedrac.envs.mountain_car:ShiftedMountainCar"


class Selective(fedrac.FedAvg):
    def select_participants(self, history, memory):
        return [0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (8, "lowest-returns")),
        ({"ppo.steps": 256}, (2, "lowest-returns")),
        ({"ppo.adaptive": False}, (1, "uniform")),
        ({"federation.start": "controller"}, (8, "uniform")),
        ({"privacy.epsilon": 1}, (1, "uniform")),
        ({"privacy.secure_aggregation": True}, (8, "uniform")),
        ({"federation.mode": "alone"}, (1, "uniform")),
        ({"federation.learner": "mine:Learner"}, (1, "uniform")),
        ({"analysis.learner": "analysed"}, (1, "uniform")),
        ({"federation.exchanges": 3, "federation.selection": "uniform"}, (3, "uniform")),
    ],
)
def test_exchanges_and_selection_give_way_where_they_must(settings, expected):
    federation = resolve(load_config("Pendulum-v1", settings))[0].federation
    assert (federation.exchanges, federation.selection) == expected


@pytest.mark.parametrize("source", sorted(set(preset_names()) - {"unlike-cars", "unlike-cheetahs"}))
def test_the_papers_presets_keep_plain_ppo(source):
    ppo = load_config(source).ppo
    assert (ppo.adaptive, ppo.search, ppo.critic_gain, ppo.min_beta) == (False, False, 1, 1e-4)


@pytest.mark.parametrize("run", ["format-1", "release-2/context", "release-2/controller-start"])
def test_a_stored_run_keeps_plain_ppo(run):
    ppo = load_config(TESTS / "released" / run / "config.toml").ppo
    assert not (ppo.adaptive or ppo.search)


@pytest.mark.parametrize(
    ("kl", "expected"), [(0.06, 1), (0.6, 10**0.3), (0.006, 0.1**0.3), (60, 4), (0, 1)]
)
def test_beta_moves_in_proportion_to_the_miss(kl, expected):
    assert adapted_beta(PPO(), 1, kl) == pytest.approx(expected)


@pytest.mark.parametrize(("kl", "expected"), [(0, 1), (0.12, 1), (0.24, 4), (10, 25)])
def test_the_penalty_stiffens_once_a_round_is_past_its_target(kl, expected):
    assert braked_beta(1, kl, 0.1) == pytest.approx(expected)


@pytest.mark.parametrize(("kl", "share"), [(0, 1), (0.3, 1), (1.2, 0.5)])
def test_a_step_past_the_limit_is_shortened(kl, share):
    received, fitted = np.float32([1, 1]), np.float32([3, -3])
    np.testing.assert_allclose(shortened(received, fitted, kl, 0.1), [1 + 2 * share, 1 - 4 * share])


@pytest.mark.parametrize(("own", "factor"), [(0, 0.15), (0.1, 0.5), (0.2, 1), (5, 2)])
def test_a_clients_say_follows_its_advantages(own, factor):
    assert stake(own, 0.2) == pytest.approx(factor)


def test_a_vast_rate_moves_no_client_far(tmp_path):
    settings = {"ppo.learning_rate": 0.1, "ppo.actor_hidden": [], "ppo.initial_beta": 0.05}
    metrics = train_here(small_on("probes:Gauge", settings), tmp_path).metrics
    assert 0.1 < max(line["kl"] for line in metrics) < 0.3  # the limit is 0.18, to second order


def test_a_mean_is_held_near_the_bounds(tmp_path):
    """The best action is the bound itself. Past it, every draw would earn the same."""
    settings = {"federation.rounds": 30, "ppo.learning_rate": 0.03, "evaluation.every": 0}
    policy = train_here(small_on("probes:Throttle", settings), tmp_path).policy
    mean = policy.network(policy.normalise(np.float32([[1], [3]])))
    assert mean.min() > 0.9 and mean.max() < 1.3


EASY = {"federation.exchanges": 4, "evaluation.every": 0, "federation.rounds": 2}


@pytest.mark.parametrize(("env", "uploads"), [("probes:Gauge", 1), (CAR, 4)])
def test_the_critic_is_averaged_once_unless_a_reward_was_searched_for(env, uploads, tmp_path):
    run = train_here(small_on(env, EASY | {"ppo.steps": 1024}), tmp_path)
    first, second = (line["bytes_up"] for line in run.metrics)
    assert first - second == 3 * (4 - uploads) * arrays(tmp_path)["critic"].nbytes
    assert "explained_variance" in run.metrics[1]


def test_the_orders_share_a_critic_that_is_averaged_once(tmp_path, monkeypatch):
    monkeypatch.setattr(PPOLearner, "averaged_once", lambda *_: ("critic",))
    found = []
    for order in "actor-first", "critic-first", "two-stage":
        settings = EASY | {"federation.order": order, "federation.rounds": 1}
        found.append(arrays(train_here(small_on("Pendulum-v1", settings), tmp_path / order).folder))
    whole = train_here(
        small_on("Pendulum-v1", settings | {"federation.exchanges": 1}), tmp_path / "1"
    )
    assert {each["critic"].tobytes() for each in found} == {
        arrays(whole.folder)["critic"].tobytes()
    }
    assert len({each["actor"].tobytes() for each in found}) == 3


@pytest.mark.parametrize("order", ["actor-first", "critic-first", "two-stage"])
def test_a_lost_process_fits_that_critic_again(order):
    settings = EASY | {"federation.order": order, "federation.strategy": "scaffold"}
    config, clients = resolve(small_on("probes:Gauge", settings))
    host = make_host(config, clients)
    states = []
    for host_for_a_task in (lambda: host, lambda: make_host(config, clients)):
        coordinator = coordinator_for(
            config, clients, lambda tasks, make=host_for_a_task: [make()(task) for task in tasks]
        )
        state, _ = coordinator.run_round(first_state(coordinator))
        states.append(coordinator.run_round(state)[0])
    for network in "actor", "critic":
        np.testing.assert_array_equal(*(state.weights[network] for state in states))


def test_masks_sum_that_critic_too(tmp_path):
    everyone = EASY | {"population.clients": 3, "federation.selection": "uniform"}
    for masked in False, True:
        settings = everyone | {"privacy.secure_aggregation": masked}
        train_here(small_on("probes:Gauge", settings), tmp_path / str(masked))
    plain, summed = (arrays(tmp_path / name)["critic"] for name in ("False", "True"))
    np.testing.assert_allclose(summed, plain, atol=1e-4)


def test_a_strategy_that_selects_is_not_in_the_defaults_way(tmp_path, no_workers):
    train_here(small_on("Pendulum-v1", {"federation.strategy": Selective}), tmp_path)
    run = fedrac.resume(tmp_path, rounds=4, strategy=Selective, workers=1, progress=False)
    assert [line["clients"] for line in run.metrics] == [[0]] * 4


def test_a_long_run_still_learns():
    assert PPO().rate("actor", 10_000) == pytest.approx(0.1 * PPO().learning_rate)
    assert PPO().kl_target_in(10_000) == pytest.approx(0.1**0.5 * PPO().kl_target)


@pytest.mark.parametrize(
    ("env", "strength"),
    [
        (CAR, 1),
        ("Acrobot-v1", 1),
        ("Pendulum-v1", 0),  # its rewards follow the state
        ("CartPole-v1", 0),  # its episodes end early
        ("probes:Gauge", 0),  # its state does not carry over
    ],
)
@pytest.mark.parametrize("order", ["actor-first", "two-stage"])
def test_only_a_hidden_reward_is_searched_for(env, strength, order, tmp_path):
    settings = {"federation.rounds": 1, "ppo.steps": 1024, "evaluation.every": 0}
    train_here(small_on(env, settings | {"federation.order": order}), tmp_path)
    assert arrays(tmp_path)["learner/search"].tolist() == [strength]


@pytest.mark.parametrize(
    ("before", "explained", "persistence", "number", "after"),
    [
        (1, 0.1, 0.4, 9, 1),
        (1, 0.5, 0.4, 9, 0.7),
        (1, 0.5, 0, 9, 1),  # a critic that explains equal rewards has found nothing
        (1, 0.1, 0.4, 41, 0.7),
        (0.7, 0.1, 0.4, 9, 0.49),
        (0, 0, 0, 9, 0),
    ],
)
def test_a_search_fades_for_good(before, explained, persistence, number, after):
    measured = {0: {"explained_variance": explained, "reward_persistence": persistence}}
    metrics = RoundMetrics(measured, [1], weighted_mean, number)
    assert next_strength(before, metrics) == pytest.approx(after)


def disturbed(env, settings=None):
    """A rollout at the search's full strength, and the policy that took it."""
    config = resolve(small_on(env, {"ppo.steps": 4096} | (settings or {})))[0]
    spaces = open_simulator(config, 0, {}).spaces
    weights = learner_for(config, spaces).initial_weights(np.random.default_rng(0))
    statistics = Statistics.empty(spaces.observation_size)
    task = Train(2, 0, spaces, weights, statistics, hyperparameters={"disturbance": 1.0})
    task = capped(config, task)
    policy = policy_of(config, spaces, task.weights["actor"], statistics, 1)
    return Environments(config, [{}]).rollout(task, policy), policy


@pytest.mark.parametrize("settings", [{}, {"population.envs_per_client": 4}, {"ppo.twins": True}])
def test_the_loss_scores_only_the_policys_own_independent_noise(settings):
    rollout, policy = disturbed(CAR, settings)
    steps = rollout.steps
    noise = (steps.raw_actions - policy.network(policy.normalise(steps.observations)))[:, 0]
    assert noise.std() == pytest.approx(0.5, rel=0.05)
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.05
    assert abs(np.corrcoef(noise, steps.observations[:, 1])[0, 1]) < 0.05
    # The car pays a tenth of its action's square, and was pushed twice as hard as that.
    assert -10 * steps.rewards[~steps.terminated].mean() == pytest.approx(0.5**2 + 1, rel=0.2)


def test_a_site_with_a_cap_is_not_disturbed():
    steps = disturbed(CAR, {"site.max_noise": 0.1})[0].steps
    assert -10 * steps.rewards.mean() == pytest.approx(0.1**2, rel=0.1)


def test_imposed_choices_are_held_and_legal():
    rollout, _ = disturbed("Taxi-v4")
    actions = rollout.steps.raw_actions[:, 0]
    assert rollout.masks[np.arange(len(actions)), actions].all()
    rollout, _ = disturbed("Acrobot-v1")
    repeats = np.diff(rollout.steps.raw_actions[:, 0]) == 0
    assert repeats[rollout.imposed[1:]].mean() > 0.8
    assert repeats[~rollout.imposed[1:]].mean() == pytest.approx(1 / 3, abs=0.05)


def test_equal_rewards_leave_the_actor_alone(tmp_path):
    def actor(rounds):
        config = small_on("MountainCar-v0", {"federation.rounds": rounds, "evaluation.every": 0})
        return arrays(train_here(config, tmp_path / str(rounds)).folder)["actor"]

    np.testing.assert_allclose(actor(1), actor(4), atol=0.02)


@pytest.mark.parametrize("mode", ["federated", "alone", "pooled"])
def test_a_search_resumes_to_the_same_bits(mode, tmp_path):
    settings = {"federation.mode": mode, "ppo.steps": 1024, "ppo.epochs": 3, "evaluation.every": 0}
    whole = train_here(small_on(CAR, settings | {"federation.rounds": 4}), tmp_path / "whole")
    train_here(small_on(CAR, settings | {"federation.rounds": 2}), tmp_path / "parts")
    assert arrays(tmp_path / "parts")["learner/search"].max() == 1
    assert_same_arrays(whole.folder, resume_here(tmp_path / "parts", rounds=4).folder)


def test_the_default_finds_the_cars_goal(tmp_path):
    settings = {"federation.rounds": 12, "evaluation.references": []}
    assert train_here(load_config(CAR, settings), tmp_path).mean_return > 80
