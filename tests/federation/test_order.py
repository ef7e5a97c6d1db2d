import numpy as np
import pytest
from helpers import small

from fedrac.backends.local import inline, make_host
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve


def one_round(order, settings=None):
    config, clients = resolve(small({"federation.order": order} | (settings or {})))
    with inline(config, clients) as backend:
        coordinator = coordinator_for(config, clients, backend)
        return coordinator.run_round(first_state(coordinator))


def actor(order, settings=None):
    return one_round(order, settings)[0].weights["actor"]


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold"])
@pytest.mark.parametrize("ppo", [{}, {"ppo.optimizer": "adam", "ppo.objective": "clip"}])
def test_every_order_fits_the_same_critic_and_another_actor(strategy, ppo):
    orders = "actor-first", "critic-first", "two-stage"
    states = [one_round(order, ppo | {"federation.strategy": strategy})[0] for order in orders]
    assert len({state.weights["critic"].tobytes() for state in states}) == 1
    assert len({state.weights["actor"].tobytes() for state in states}) == 3


@pytest.mark.parametrize("order", ["critic-first", "two-stage"])
def test_with_a_frozen_critic_the_order_changes_nothing(order):
    frozen = {"ppo.critic_learning_rate": 0}
    assert np.array_equal(actor(order, frozen), actor("actor-first", frozen))


def test_two_stage_with_one_client_is_critic_first():
    alone = {"federation.clients_per_round": 1}
    assert np.array_equal(actor("two-stage", alone), actor("critic-first", alone))


def test_two_stage_counts_both_exchanges_and_its_steps_once():
    (_, one), (_, two) = one_round("actor-first"), one_round("two-stage")
    assert two["env_steps"] == one["env_steps"] == 128 * (3 + 3)  # with the calibration's
    moments = 3 * 8 * (2 + 2 * 3)  # come with the critics too, so that an odd client is left out
    assert two["bytes_up"] == one["bytes_up"] + moments
    assert two["bytes_down"] == 2 * one["bytes_down"]


def test_a_lost_rollout_is_collected_again_to_the_same_bits():
    config, clients = resolve(small({"federation.order": "two-stage"}))
    forgetful = coordinator_for(
        config, clients, lambda tasks: [make_host(config, clients)(t) for t in tasks]
    )
    state, _ = forgetful.run_round(first_state(forgetful))
    assert np.array_equal(state.weights["actor"], actor("two-stage"))
