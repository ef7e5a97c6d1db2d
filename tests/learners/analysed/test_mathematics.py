import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import Counter
from scipy import optimize, special

from fedrac import Config
from fedrac.envs.tabular import RandomMDP, WindyGrid
from fedrac.learners.analysed import schedules
from fedrac.learners.analysed.functions import TwoLayer, project
from fedrac.learners.analysed.learner import AnalysedLearner
from fedrac.learners.analysed.measures import agreement, federation_target
from fedrac.learners.analysed.update import improved_logits
from fedrac.learners.protocol import ClientRound, Exchange, Steering
from fedrac.mdp import MDP
from fedrac.models.perceptron import forward
from fedrac.rollouts.describe import describe
from fedrac.rollouts.trajectory import Rollout, Trajectory

THREE = st.lists(st.floats(-2, 2), min_size=3, max_size=3).map(np.array)


def test_one_exact_update_from_a_uniform_policy():
    logits = improved_logits(np.zeros(2), np.array([10.0, 8.0]), beta=2)
    assert special.softmax(logits) == pytest.approx([0.731059, 0.268941], abs=1e-6)


@given(THREE, THREE, st.floats(0.5, 5))
def test_eq_6_as_corrected_maximises_eq_5(logits, action_values, beta):
    def eq_5(candidate):
        new, old = special.softmax(candidate), special.softmax(logits)
        return new @ action_values - beta * special.rel_entr(new, old).sum()

    best = -optimize.minimize(lambda candidate: -eq_5(candidate), logits).fun
    ours = eq_5(improved_logits(logits, action_values, beta))
    assert best - 1e-9 <= ours <= best + 1e-3


def test_the_gaussian_update_moves_the_mean_by_the_slope_of_q():
    """For Q = slope · a, eq. 5's best mean is the old one plus σ² · slope / β."""
    analysis = {"learner": "analysed", "actor": "log-linear", "beta": 2, "narrowing": 1}
    config = Config(
        analysis=analysis, ppo={"optimizer": "sgd", "learning_rate": 0.5, "batch_size": 32}
    )
    networks = AnalysedLearner(config, describe(Counter()))
    networks.values = lambda critic, observations, actions: 3 * actions
    rng, states = np.random.default_rng(0), np.zeros((256, 1), np.float32)
    steps = Trajectory(states, rng.standard_normal((256, 1), np.float32), *[None] * 4)
    weights = networks.initial_weights(rng)
    update = networks.begin_update(ClientRound(0, 1, 0, weights, Rollout(steps, [])))
    actor, _ = update.fit("actor", weights["actor"], weights, Steering(), Exchange())
    assert forward(networks.actor.layers(actor), states[0]) == pytest.approx(0.5 * 3 / 2, 1e-3)


def test_the_two_layer_network_is_eqs_3_and_4():
    width, state = 2000, np.float32([0.6, -0.8])
    network = TwoLayer.drawn(np.random.default_rng(0), np.ones(2, np.float32), 3, width)
    theta = network.initial.reshape(width, 6)
    inputs = np.array([[*state, 1, *action] for action in np.eye(3)]) / 3**0.5
    assert np.linalg.norm(inputs, axis=1) == pytest.approx(1)
    expected = np.maximum(inputs @ theta.T, 0) @ network.signs / width**0.5
    assert forward(network.layers(network.initial), state) == pytest.approx(expected, abs=1e-6)
    assert theta.var() == pytest.approx(1 / (6 * width), 0.05)
    assert set(network.signs) == {-1, 1}


def test_projection_is_onto_a_ball_round_the_initial_weights():
    centre = np.array([10.0, 10.0])
    assert project(centre + np.array([3, 4]), centre, 1.0) == pytest.approx([10.6, 10.8])
    assert project(centre + 0.1, centre, 1.0) == pytest.approx([10.1, 10.1])


def test_section_4_3s_schedule():
    config = Config(analysis={"schedule": "paper", "beta": 2}, federation={"rounds": 25})
    assert schedules.penalty(config) == 10
    assert [schedules.inverse_temperature(config, t) for t in (0, 5)] == [0, 5 / 1250]


def test_a_two_state_chain_solved_by_hand():
    chain = MDP(np.array([[[0.0, 1]], [[0, 1]]]), np.array([[0.0], [1]]), np.array([1.0, 0]))
    policy = np.ones((2, 1))
    assert chain.values(policy, 0.75) == pytest.approx([3, 4])
    assert chain.visitation(policy, 0.75) == pytest.approx([0.25, 0.75])
    other = chain._replace(start=np.array([0.0, 1]), rewards=2 * chain.rewards)
    expected = [3, (0.75 * 4 + 1 * 8) / 1.75]  # only the first client is ever in state 0
    assert federation_target([chain, other], policy, 0.75).ravel() == pytest.approx(expected)


@given(st.sampled_from([RandomMDP, WindyGrid]), st.floats(0, 1), st.floats(0, 1))
def test_every_problem_is_an_mdp_whose_visitation_gives_its_return(kind, variant, heterogeneity):
    mdp = kind(variant, heterogeneity).mdp
    assert mdp.transitions.min() >= 0
    assert mdp.transitions.sum(-1) == pytest.approx(1)
    policy = np.full(mdp.rewards.shape, 0.25)
    by_visits = mdp.visitation(policy, 0.9) @ mdp.rewards.mean(1) / 0.1
    assert by_visits == pytest.approx(mdp.expected_return(policy, 0.9))


def test_the_wind_blows_where_the_variant_says():
    north = WindyGrid(variant=0.25, heterogeneity=1, size=5)
    assert north.mdp.transitions[20, 0, [21, 15]] == pytest.approx([0.5, 0.5])  # a step east
    assert north.render().shape == (240, 240, 3)


def test_agreement_is_the_mean_cosine_between_pairs():
    assert agreement(np.array([[1, 0], [3, 0], [0, 2]])) == pytest.approx(1 / 3)
    assert agreement(np.array([[1, 0], [0, 0]])) is None
