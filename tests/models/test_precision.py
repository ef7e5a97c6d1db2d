"""Readings that float32 cannot hold, such as a clock's."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import arrays, assert_same_arrays, small_on, train_here
from probes import Gauge

import fedrac
from fedrac.models.export.onnx import export_onnx
from fedrac.rollouts.describe import needs_float64

CLOCK = 1.76e9
LEARNS = {"federation.rounds": 12, "ppo.learning_rate": 0.02, "evaluation.episodes": 3}


class Misdeclared(Gauge):
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)


class Meter(Gauge):
    """Whole numbers, inside a Dict."""

    observation_space = spaces.Dict(count=spaces.Box(0, 2**62, (2,), np.int64))

    def read(self):
        return {"count": np.rint(super().read()).astype(np.int64)}


class Rounded(Gauge):
    def read(self):
        return super().read().astype(np.float32)


def trained(env, folder, **arguments):
    return train_here(small_on(env, LEARNS | {"population.kwargs": arguments}), folder)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(Gauge, tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(
    ("env", "unit", "zero"), [(Gauge, 1, CLOCK), (Misdeclared, 1, CLOCK), (Meter, 1000, 1e15)]
)
def test_an_offset_changes_nothing_that_is_learned(env, unit, zero, plain, tmp_path):
    assert plain.mean_return > -2  # ignoring the reading scores −5
    run = trained(env, tmp_path, unit=unit, zero=zero)
    assert run.mean_return == pytest.approx(plain.mean_return, abs=0.2)


def test_the_saved_policy_and_its_export_keep_the_precision(plain, tmp_path, caplog):
    trained(Gauge, tmp_path, zero=CLOCK)
    policy, levels = fedrac.load_policy(tmp_path), np.linspace([-0.8, 0], [0.8, 0], 9)
    actions = policy.act(CLOCK + levels)
    np.testing.assert_allclose(actions, plain.policy.act(levels), atol=0.1)

    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    [exported] = session.run(["actions"], {"observations": CLOCK + levels})
    np.testing.assert_allclose(exported, actions, atol=1e-5)
    assert "takes float64" in caplog.text


def test_ordinary_float64_readings_are_learned_as_float32_ones(plain, tmp_path):
    assert_same_arrays(plain.folder, trained(Rounded, tmp_path).folder)
    assert plain.policy.normalise.mean.dtype == arrays(tmp_path)["actor"].dtype == np.float32


def test_one_wild_reading_does_not_hide_a_clock():
    rows = list(CLOCK + np.random.default_rng(0).uniform(-1, 1, (64, 1)))
    rows[0] = np.zeros(1)
    assert needs_float64(rows)
    assert not needs_float64([row - CLOCK for row in rows])
