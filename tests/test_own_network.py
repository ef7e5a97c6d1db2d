"""A network with memory, which `toy_network.py` adds with no edit to the engine."""

import numpy as np
import pytest
from helpers import assert_same_arrays, small, train_here
from seams import Cue, toy
from toy_network import Elman

import fedrac
from fedrac.models.export.onnx import export_onnx

pytestmark = pytest.mark.usefixtures("no_workers")

LEARNS = {"federation.rounds": 12, "ppo.epochs": 10, "ppo.learning_rate": 0.01}
SCORED = {"evaluation.episodes": 40, "evaluation.references": ["random"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_here(toy("network", LEARNS | SCORED), tmp_path_factory.mktemp("run"))


def answers(policy, cue):
    actor = policy.start()
    return [actor.act([seen]) for seen in (cue, 0, 0, 0)][-1]


def test_it_learns_what_a_perceptron_cannot(run, tmp_path):
    assert run.mean_return == 1
    forgetful = toy("network", LEARNS | SCORED | {"network.module": ""})
    assert train_here(forgetful, tmp_path).mean_return < 0.65


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"population.envs_per_client": 3},
        {"population.keep_alive": True, "ppo.steps": 130},
        {"federation.mode": "pooled", "federation.strategy": "fedavg"},
    ],
)
def test_the_learner_sees_the_policy_that_acted(settings, tmp_path):
    """If their memories differed at any step, the ratio there would not be 1."""

    class Ratio(fedrac.Loss):
        def metrics(self, batch):
            acted = batch.old.log_probs[:, 0].argmax(-1) == batch.actions[:, 0]
            return {"off": abs(batch.log_ratio).max(), "as_acted": acted.mean()}

    still = {"ppo.learning_rate": 0, "ppo.actor_gain": 1e6, "ppo.loss": Ratio}
    run = train_here(toy("network", still | settings | {"federation.rounds": 2}), tmp_path)
    for line in run.metrics:
        assert line["loss/off"] < 1e-3 and line["loss/as_acted"] == 1


def test_a_policy_acts_through_start_once_it_has_its_class(run):
    for policy in run.policy, fedrac.load_policy(run.folder, network=Elman):
        assert (answers(policy, -1), answers(policy, 1)) == (0, 1)
        with pytest.raises(fedrac.BadInput, match=r"policy\.start\(\)"):
            policy.act([1])
    with pytest.raises(fedrac.BadInput, match="network=Elman"):
        answers(fedrac.load_policy(run.folder), 1)


def test_an_actor_takes_a_batch_of_episodes(run):
    actor = run.policy.start()
    actions = [actor.act(np.float32(seen)[:, None]) for seen in ([1, -1], [0, 0], [0, 0], [0, 0])]
    assert actions[-1].tolist() == [1, 0]


def test_a_perceptrons_actor_acts_as_its_policy(tmp_path):
    policy = train_here(small(), tmp_path).policy
    assert policy.start().act([-0.4, 0.01]) == policy.act([-0.4, 0.01])
    with pytest.raises(fedrac.BadInput, match="leave network= out"):
        fedrac.load_policy(tmp_path, network=Elman)


def test_it_is_evaluated_and_personalised(run, tmp_path):
    assert fedrac.evaluate(run.folder)["mean_return"] == 1
    fedrac.personalise(run.folder, tmp_path, rounds=1, workers=1, progress=False)
    assert answers(fedrac.load_policy(tmp_path, client=1, network=Elman), 1) == 1


def test_it_runs_on_environments_whose_fast_paths_need_a_perceptron(tmp_path):
    own = {"network.module": Elman, "evaluation.every": 0, "federation.rounds": 1}
    for preset in ("mountain-cars", "hoppers"):
        fast = train_here(small(own, preset), tmp_path / preset)
        slow = small(own | {"population.fast_paths": False}, preset)
        assert_same_arrays(fast.folder, train_here(slow, tmp_path / f"slow-{preset}").folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("population.context", ["shift"]),
        ("ppo.twins", True),
        ("federation.start", "controller"),
        ("diagnostics.every", 1),
        ("analysis.learner", "analysed"),
    ],
)
def test_what_needs_a_perceptron_is_refused_by_name(key, value):
    with pytest.raises(fedrac.BadInput, match=r"network\.module"):
        small({"network.module": Elman, key: value})


def test_and_so_are_onnx_and_a_policy_file_alone(run, tmp_path):
    with pytest.raises(fedrac.BadInput, match="ONNX model needs a built-in network"):
        export_onnx(run.policy, tmp_path / "policy.onnx")
    with pytest.raises(fedrac.BadInput, match="needs a built-in network"):
        fedrac.evaluate(run.folder / "policy.safetensors", settings={"population.env": Cue})


class NeverForgets(Elman):
    def apply(self, weights, state, inputs, resets):
        return super().apply(weights, state, inputs, resets & False)


class Flat(Elman):
    def apply(self, weights, state, inputs, resets):
        outputs, state = super().apply(weights, state, inputs, resets)
        return outputs.ravel(), state


class Unfinished(fedrac.Network):
    pass


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (NeverForgets, "forget the state"),
        (Flat, "outputs of shape"),
        (Unfinished, "abstract"),
        (Cue, r"subclass of fedrac\.Network"),
    ],
)
def test_a_mistake_in_it_is_named_before_round_1(network, words, tmp_path):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(toy("network", {"network.module": network}), tmp_path)
