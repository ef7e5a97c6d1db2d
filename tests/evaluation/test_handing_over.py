"""The policy that a user takes away is the best one, and is the one that was scored."""

from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest
from helpers import TESTS, cli, resume_here, small_on, train_here
from probes import Gauge
from scripted import Scripted, action_of, constant_actor, scripted

import fedrac
from fedrac.backends.local import inline
from fedrac.config.base import with_values
from fedrac.evaluation.client import evaluation_episodes
from fedrac.federation.outcomes import Failure
from fedrac.runs.train import start
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture(scope="module")
def past_its_best(tmp_path_factory):
    return train_here(scripted([0.2, 0.6, -0.4]), tmp_path_factory.mktemp("run"))


def test_every_way_in_gives_the_best_unless_the_last_is_asked_for(past_its_best):
    folder = past_its_best.folder
    assert past_its_best.mean_return == pytest.approx(6)
    for path in (folder, folder / "policy.safetensors", folder / "best.safetensors"):
        assert action_of(fedrac.load_policy(path)) == 0.6
    assert action_of(fedrac.load_policy(folder, client=1)) == 0.6
    assert action_of(fedrac.load_policy(folder, last=True)) == -0.4
    assert fedrac.evaluate(folder, workers=1)["mean_return"] == pytest.approx(6)
    assert fedrac.evaluate(folder, last=True, workers=1)["mean_return"] == pytest.approx(-4)


@pytest.mark.parametrize(("flags", "action"), [([], 0.6), (["--last"], -0.4)])
def test_export_says_when_its_policy_loses(past_its_best, flags, action, tmp_path):
    done = cli("export", past_its_best.folder, "--onnx", tmp_path / "policy.onnx", *flags)
    model = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    readings = np.array([[0], [np.nan], [-np.inf]], np.float32)
    actions, valid = model.run(["actions", "valid"], {"observations": readings})
    assert actions[0, 0] == pytest.approx(action) and valid.tolist() == [True, False, False]
    assert ("Loses to your controller" in done.stderr) == (action < 0)


@pytest.mark.parametrize(("file", "action"), [("", 0.6), ("checkpoint.safetensors", -0.4)])
def test_the_start_is_a_candidate_too(past_its_best, file, action, tmp_path):
    config = scripted([-0.9], {"start_from": str(past_its_best.folder / file)})
    assert action_of(train_here(config, tmp_path).policy) == action
    assert read_best_evaluation(RunFolder(tmp_path))["round"] == 0


def test_a_resumed_run_hands_over_a_later_best(tmp_path):
    train_here(scripted([0.5, 0.1, 0.7], {"federation.rounds": 2}), tmp_path)
    assert action_of(resume_here(tmp_path, rounds=3).policy) == 0.7


class OwnBiases(fedrac.FedAvg):
    def personal_parts(self):
        return [list(self.scope.layout)[-2]] if self.scope.network == "actor" else []


class OwnStarts(Scripted):
    def starting_weights(self, weights, client, memory):
        return constant_actor(weights, client / 10) if self.scope.network == "actor" else weights


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.strategy": OwnBiases},
        {"federation.strategy": OwnStarts, "federation.options.actions": [0, 0, 0]},
        {"federation.statistics": "per-client"},
    ],
)
def test_each_client_is_deployed_with_the_policy_that_it_was_scored_with(settings, tmp_path):
    config = small_on("probes:Gauge", settings | {"population.vary.zero.uniform": [0, 2]})
    train_here(config, tmp_path)
    with pytest.raises(fedrac.BadInput, match="has a policy of its own"):
        fedrac.load_policy(tmp_path)
    for client in read_best_evaluation(RunFolder(tmp_path))["clients"]:
        policy, env = fedrac.load_policy(tmp_path, client=client["id"]), Gauge(**client["params"])
        [(seed, _)] = evaluation_episodes(config, client["id"])
        observation, earned = env.reset(seed=seed)[0], 0
        for _ in range(15):
            observation, reward, *_ = env.step(policy.act(observation))
            earned += reward
        assert earned == pytest.approx(client["return"], rel=1e-4)


def test_a_client_is_found_by_its_name_and_has_its_context(tmp_path):
    (table := tmp_path / "fleet.csv").write_text("town,zero\nOslo,1\nTurin,2\nGhent,4\n")
    named = {"population.table": str(table), "population.name_column": "town"}
    config = small_on(
        "probes:Gauge", named | {"population.clients": 3, "population.context": ["zero"]}
    )
    folder = train_here(config, tmp_path / "run").folder
    assert fedrac.load_policy(folder, client="Turin").context == {"zero": 2}
    with pytest.raises(fedrac.BadInput, match="Did you mean 'Turin'"):
        fedrac.load_policy(folder, client="Torin")
    done = cli("export", folder, "--client", "Oslo", "--onnx", tmp_path / "oslo.onnx", cwd=TESTS)
    assert done.returncode == 0


def test_an_evaluation_that_nobody_answered_counts_for_nothing(tmp_path):
    @contextmanager
    def with_outage(config, clients):
        with inline(config, clients) as run:
            yield (
                lambda tasks: (
                    [Failure(task.client, "away", absent=True) for task in tasks]
                    if (tasks[0].kind, tasks[0].round) == ("evaluate", 2)
                    else run(tasks)
                )
            )

    config = with_values(scripted([0.1, 0.2, 0.3, 0.2, 0.9]), {"evaluation.patience": 1})
    run = start(config, tmp_path, with_outage)
    assert (len(run.metrics), action_of(run.policy)) == (4, 0.3)
