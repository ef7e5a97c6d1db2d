import jax.numpy as jnp
import numpy as np
import pytest

from fedrac.config import PPO, Config
from fedrac.core.spaces import Spaces
from fedrac.learners.descent import Descent, descend, make_optimizer, minibatches
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.protocol import Steering


def two_steps(gradient, steering, optimizer="sgd"):
    def loss(weights, batch):
        return gradient * weights.sum()

    optimizer, batches = make_optimizer(optimizer, 10), jnp.zeros((2, 1), int)
    return descend(loss, jnp.zeros(1), jnp.zeros(1), Descent(batches, 0.1, steering), optimizer)[0]


def test_fedprox_pulls_towards_the_received_weights():
    assert two_steps(1, Steering(proximal=1.0)) == pytest.approx(-0.19)


def test_the_correction_comes_after_clipping():
    assert two_steps(1000, Steering(correction=jnp.full(1, 5.0))) == pytest.approx(-2 * 0.1 * 15)


def test_the_correction_comes_after_adams_scaling():
    moved = two_steps(7, Steering(correction=jnp.full(1, 5.0)), "adam")
    assert moved == pytest.approx(-2 * 0.1 * 6, 1e-4)


def test_a_zero_gradient_moves_nothing():
    assert two_steps(0, Steering()) == 0


@pytest.mark.parametrize(("samples", "rows"), [(65, 1), (128, 2), (10, 1)])
def test_an_epoch_uses_no_sample_twice(samples, rows):
    batches = minibatches(np.random.default_rng(0), samples, 64, epochs=3)
    assert len(batches) == 3 * rows == PPO(epochs=3, batch_size=64).gradient_steps(samples)
    assert len(set(batches[:rows].ravel())) == rows * min(64, samples)


def test_initial_weights_are_orthogonal_with_their_gains():
    action = {"kind": "Box", "shape": [2], "low": [-1, -1], "high": [1, 1], "dtype": "float32"}
    networks = PPOLearner(
        Config(ppo={"initial_std": 0.5}), Spaces({"kind": "Box", "shape": [3]}, action)
    )
    actor = networks.actor.unpack(networks.initial_weights(np.random.default_rng(0))["actor"])
    layers, log_std = actor.layers, actor.log_std
    for (weights, biases), gain in zip(layers, [2**0.5, 2**0.5, 0.01], strict=True):
        assert np.linalg.svd(weights)[1] == pytest.approx(gain, 1e-5)
        assert not biases.any()
    assert np.exp(log_std) == pytest.approx([0.5, 0.5])
