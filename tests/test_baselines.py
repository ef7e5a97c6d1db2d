"""The published strategies: FedKL, FedPer, and the clustered one."""

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here

import fedrac
from fedrac.learners.registry import learner_for
from fedrac.store.checkpoint import load_checkpoint

# Half of the clients are paid for their action, and half for its opposite.
OPPOSED = {"population.vary.reward": {"values": [1.0, 1.0, -1.0, -1.0]}}
OPPOSED |= {"federation.clients_per_round": 4, "ppo.learning_rate": 0.03, "federation.rounds": 15}


def opposed(strategy, settings=None):
    return small_on(
        "probes:Throttle", OPPOSED | {"federation.strategy": strategy} | (settings or {})
    )


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("fedper", {}), ("clustered", {"federation.options.clusters": 2})],
)
def test_opposed_clients_are_each_served(strategy, settings, tmp_path):
    run = train_here(opposed(strategy, settings), tmp_path)
    assert run.worst_return > 3  # of 5, where one policy earns 0 in the mean
    actions = [fedrac.load_policy(tmp_path, client=c).act(np.ones(1))[0] for c in range(4)]
    assert np.sign(actions).tolist() == [1, 1, -1, -1]
    with pytest.raises(fedrac.BadInput, match="Choose one with --client"):
        fedrac.load_policy(tmp_path)


def test_like_clients_end_in_one_cluster(tmp_path):
    train_here(opposed("clustered", {"federation.options.clusters": 2}), tmp_path)
    first, second, third, fourth = arrays(tmp_path)["strategy/actor/chosen"]
    assert first == second != third == fourth


@pytest.mark.parametrize("strategy", ["fedkl", "fedper", "clustered"])
@pytest.mark.parametrize(
    "settings", [{"federation.local_rollouts": 2}, {"federation.exchanges": 2}]
)
def test_they_resume_to_the_same_bits(strategy, settings, tmp_path):
    whole = train_here(opposed(strategy, settings | {"federation.rounds": 4}), tmp_path / "whole")
    train_here(opposed(strategy, settings | {"federation.rounds": 2}), tmp_path / "parts")
    assert_same_arrays(whole.folder, resume_here(tmp_path / "parts", rounds=4).folder)


def test_fedper_never_moves_the_global_last_layer(tmp_path):
    runs = [
        train_here(opposed("fedper", {"federation.rounds": n}), tmp_path / str(n)) for n in (1, 3)
    ]
    early, late = (load_checkpoint(run.folder / "checkpoint.safetensors") for run in runs)
    for network, layout in learner_for(opposed("fedper"), late.spaces).layouts.items():
        moved = early.weights[network] != late.weights[network]
        shared = {name for name, part in layout.items() if moved[part.span].any()}
        assert shared == layout.keys() - {"1/weights", "1/biases"}


def test_fedkl_holds_the_drift_near_its_target(tmp_path):
    def drift(target):
        settings = {"federation.local_rollouts": 4, "federation.options.global_kl_target": target}
        settings |= {"ppo.learning_rate": 0.003, "federation.rounds": 4, "ppo.epochs": 10}
        return train_here(opposed("fedkl", settings), tmp_path / str(target)).metrics[-1]

    tight, loose = drift(0.005), drift(50)
    assert tight["loss/global_distance"] == pytest.approx((0.005 / 2) ** 0.5, rel=0.6)
    assert loose["loss/global_distance"] > 4 * tight["loss/global_distance"]
    assert loose["loss/global_weight"] == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        ("fedkl", {"ppo.loss": "seams:Counting"}, "takes no ppo.loss"),
        ("fedkl", {"analysis.learner": "analysed"}, "no other learner"),
        ("fedkl", {"federation.options.global_kl_target": 0}, "should be above 0"),
        ("fedper", {"population.holdout": 0.25}, "population.holdout needs it"),
        ("fedper", {"diagnostics.every": 1}, "diagnostics.every needs it"),
        ("fedper", {"privacy.secure_aggregation": True}, "strategy fedper"),
        ("clustered", {"privacy.epsilon": 1}, "strategy clustered"),
        ("clustered", {"federation.server_optimizer": "adam"}, "no federation.server_optimizer"),
        ("clustered", {"federation.options.clusters": 1}, "from 2 to 100"),
    ],
)
def test_what_they_cannot_do_is_refused(strategy, settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small({"federation.strategy": strategy} | settings), tmp_path)


def test_fedper_has_no_policy_for_other_clients(tmp_path, no_workers):
    train_here(opposed("fedper", {"federation.rounds": 1}), tmp_path / "run")
    with pytest.raises(fedrac.BadInput, match="private parts"):
        train_here(opposed("fedavg", {"start_from": str(tmp_path / "run")}), tmp_path / "next")
    with pytest.raises(fedrac.BadInput, match="private parts"):
        fedrac.evaluate(tmp_path / "run", settings={"population.seed": 5})
