"""A Flax or Equinox module as `network.module`."""

import numpy as np
import pytest
from helpers import assert_same_arrays, resume_here, small_on, train_here

import fedrac
from fedrac.core.plugins import load_callable

LEARNS = {"federation.rounds": 12, "ppo.learning_rate": 0.02, "evaluation.references": []}


def with_module(name, settings=None):
    return small_on("probes:Gauge", {"network.module": f"toy_modules:{name}"} | (settings or {}))


@pytest.mark.parametrize("name", ["Nnx", "Equinox"])
def test_it_learns_resumes_and_is_deployed_with_its_class(name, tmp_path):
    train_here(with_module(name, LEARNS | {"federation.rounds": 10}), tmp_path / "parts")
    run = resume_here(tmp_path / "parts", rounds=12)
    assert_same_arrays(run.folder, train_here(with_module(name, LEARNS), tmp_path / "whole").folder)
    assert run.mean_return > -1  # against about −5 for ignoring the reading
    policy = fedrac.load_policy(run.folder, network=load_callable(f"toy_modules:{name}", None))
    action = policy.act([0.5, 0])
    assert isinstance(action, np.ndarray) and action == pytest.approx([0.5], abs=0.3)
    with pytest.raises(fedrac.BadInput, match=f"network={name}"):
        fedrac.load_policy(run.folder).act([0.5, 0])


def test_one_with_more_than_parameters_is_refused(tmp_path):
    with pytest.raises(fedrac.BadInput, match="parameters only, and not batch_stats"):
        train_here(with_module("WithStatistics"), tmp_path)
