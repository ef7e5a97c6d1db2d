"""Every way of running a tanh network runs the same one."""

import numpy as np
import onnxruntime
import pytest
from helpers import layout_of, small, small_on, train_here

import fedrac
from fedrac.models.export.onnx import export_onnx
from fedrac.models.passes import batch_outputs
from fedrac.rollouts.actors import fastest_actor

TANH = {"ppo.activation": "tanh", "ppo.actor_gain": 1.0, "federation.rounds": 1}


def test_a_tanh_network_by_hand():
    network = layout_of((1, 1, 1), activation="tanh").unpack(np.float32([2, -1, 3, 0.5]))
    inputs = np.float32([[-1], [2]])
    for outputs in network(inputs), batch_outputs(network, inputs):
        np.testing.assert_allclose(outputs, 3 * np.tanh(2 * inputs - 1) + 0.5, rtol=1e-6)


def test_the_file_the_rollout_and_the_export_agree(tmp_path):
    policy = train_here(small_on("probes:Gauge", TANH), tmp_path).policy
    seen = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
    (first, first_biases), (last, last_biases) = policy.layers
    outputs = np.tanh(policy.normalise(seen) @ first.T + first_biases) @ last.T + last_biases
    export_onnx(policy, tmp_path / "policy.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        ["actions"], {"observations": seen}
    )
    np.testing.assert_allclose(
        [fastest_actor(policy).step(row, True).copy() for row in seen], outputs, atol=1e-5
    )
    for actions in policy.act(seen), exported:
        np.testing.assert_allclose(actions, outputs.clip(-1, 1), atol=1e-5)


def test_the_compiled_car_runs_it_too(tmp_path):
    compiled, plain = (
        train_here(small(TANH | {"population.keep_alive": alive}), tmp_path / str(alive))
        for alive in (False, True)
    )
    assert compiled.mean_return == pytest.approx(plain.mean_return, rel=1e-2)


def test_the_analysed_learner_refuses_it():
    with pytest.raises(fedrac.BadInput, match="activation is for PPO"):
        fedrac.Config(preset="tabular", ppo={"activation": "tanh"})
