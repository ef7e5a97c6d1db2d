from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from fedrac.learners.distributions import Categorical, Gaussian, distribution
from fedrac.learners.ppo.losses import Loss
from fedrac.models.perceptron import perceptron_of

ONE = jnp.ones((1, 1))


def constant_actor(outputs, log_std=()):
    return perceptron_of([(jnp.zeros((len(outputs), 1)), jnp.array(outputs))], jnp.array(log_std))


def test_gaussian_against_known_answers():
    narrow, wide = Gaussian(0 * ONE, 0 * ONE), Gaussian(ONE, np.log(2) * ONE)
    assert narrow.kl(wide)[0] == pytest.approx(0.443147, abs=1e-6)
    assert wide.log_prob(3 * ONE)[0] == pytest.approx(stats.norm(1, 2).logpdf(3))
    assert wide.entropy()[0] == pytest.approx(stats.norm(1, 2).entropy())


def test_a_divergence_is_never_negative_and_its_root_has_a_gradient():
    log_std = jnp.linspace(-3, 1, 500)[:, None]
    gaussian = Gaussian(0 * log_std, log_std)
    assert (gaussian.kl(gaussian) >= 0).all()
    choice = Categorical(jax.nn.log_softmax(jnp.stack([log_std, -log_std], -1)))
    assert (choice.kl(Categorical(choice.log_probs + 1e-7)) >= 0).all()

    def root(log_std):
        return jnp.sqrt(gaussian.kl(Gaussian(0 * log_std, log_std))).sum()

    assert jnp.isfinite(jax.grad(root)(log_std)).all()


def test_choices_of_different_sizes_are_independent_softmaxes():
    scores = [1.0, 2.0, 0.5, -1.0, 3.0]
    first, second = special.softmax(scores[:2]), special.softmax(scores[2:])
    policy = distribution(constant_actor(scores), ONE, (2, 3))
    uniform = distribution(constant_actor([0.0] * 5), ONE, (2, 3))
    entropy = stats.entropy(first) + stats.entropy(second)
    assert policy.log_prob(jnp.array([[1, 2]]))[0] == pytest.approx(
        np.log(first[1] * second[2]), 1e-5
    )
    assert policy.entropy()[0] == pytest.approx(entropy, 1e-5)
    assert policy.kl(uniform)[0] == pytest.approx(np.log(6) - entropy, 1e-5)


@pytest.mark.parametrize(
    ("objective", "draw", "advantage", "bonus", "expected"),
    [
        ("kl", 1, 1, 0, -np.exp(0.5) + 3 * 0.5),
        ("kl", 9, 1, 0, -10 + 3 * 0.5),  # the ratio's cap
        ("clip", 1, 1, 0, -1.2),
        ("clip", 1, -1, 0, np.exp(0.5)),
        ("clip", 1, 0, 0.1, -0.1 * stats.norm.entropy()),
    ],
)
def test_actor_loss_when_the_mean_moves_from_0_to_1(objective, draw, advantage, bonus, expected):
    old = Gaussian(0 * ONE, 0 * ONE)
    new, raw_actions = Gaussian(ONE, 0 * ONE), draw * ONE
    log_ratio = new.log_prob(raw_actions) - old.log_prob(raw_actions)
    batch = SimpleNamespace(old=old, new=new, log_ratio=log_ratio, advantages=advantage, beta=3)
    batch.entropy_bonus = bonus
    loss = Loss(
        objective, clip_range=0.2, max_ratio=10, entropy_bonus=bonus, critic_l2=0, options={}
    )
    assert loss.actor(batch) == pytest.approx(expected, 1e-5)
