import json

import pytest
from helpers import assert_same_arrays, cli, resume_here, small_on, train_here

import fedrac
from fedrac.evaluation import scorer
from fedrac.report.run_page import write_run_report
from fedrac.runs.trained import policy_for
from fedrac.store import best as bests

pytestmark = pytest.mark.usefixtures("no_workers")


def config(**evaluation):
    settings = {"federation.strategy": "tanks:UpThenDown", "federation.rounds": 8}
    settings |= {"population.kwargs": {"gain": 0.0, "luck": 1.0}, "evaluation.every": 1}
    settings |= {f"evaluation.{key}": value for key, value in evaluation.items()}
    return small_on("tanks:Tank", settings)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return train_here(config(patience=2), tmp_path_factory.mktemp("stopped"))


def test_the_best_policy_is_kept_and_confirmed_and_the_run_stops(stopped):
    returns = [record["eval_return"] for record in stopped.metrics]
    assert len(returns) == 5 and stopped.mean_return == max(returns)
    assert policy_for(stopped.folder, None, best=True).act([0.3]) == [5]
    assert policy_for(stopped.folder, None, last=True).act([0.3]) == [7.5]
    best = json.loads((stopped.folder / "best.json").read_text())
    assert (best["round"], best["mean_return"]) == (3, max(returns))
    assert 0 < best["confirmed"]["mean_return"] != best["mean_return"]  # other luck, no error
    printed = json.loads(cli("evaluate", stopped.folder, "--best", "--json", "--workers=1").stdout)
    assert printed["mean_return"] == max(returns)
    page = write_run_report(stopped.folder).read_text()
    assert "Stopped early" in page and "Unfinished" not in page
    assert len(resume_here(stopped.folder).metrics) == 5


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (bests, "save_policy", 3),
        (bests, "write_best_evaluation", 3),
        (scorer.Scorer, "has_new_best", 5),
        (scorer.Scorer, "confirm_best", 1),
    ],
)
def test_a_run_that_dies_anywhere_resumes_to_the_same(stopped, tmp_path, owner, name, call):
    real, calls = getattr(owner, name), []

    def dying(*arguments):
        calls.append(name)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, dying)
        train_here(config(patience=2), tmp_path)
    assert len(resume_here(tmp_path).metrics) == 5
    assert_same_arrays(tmp_path, stopped.folder)
    ours, theirs = (json.loads((f / "best.json").read_text()) for f in (tmp_path, stopped.folder))
    assert ours == theirs
    assert fedrac.load_policy(tmp_path / "best.safetensors").act([0.3]) == [5]


def test_neither_a_missing_client_nor_a_held_out_one_makes_a_policy_the_best():
    def evaluation(*returns):
        clients = [{"id": n, "return": x, "held_out": n == 0} for n, x in enumerate(returns)]
        return {"clients": clients, "mean_return": 0}

    best = evaluation(0, 5, -100)
    assert not bests.improves(evaluation(0, 4), best)
    assert not bests.improves(evaluation(900, 5, -101), best)
    assert bests.improves(evaluation(-900, 5, -99), best)


def test_a_best_that_can_no_longer_be_compared_gives_way():
    def on(client):
        return {"clients": [{"id": client, "return": 0}], "mean_return": 0}

    assert bests.improves(on(1), on(0)) and not bests.improves({"mean_return": None}, on(0))
    whole, part = {"summed": [0, 1], "mean_return": 5}, {"summed": [0], "mean_return": 9}
    assert bests.improves(part, whole, revoked=[1]) and not bests.improves(part, whole)


def test_a_run_without_evaluations_has_no_best(tmp_path):
    train_here(config(every=0), tmp_path)
    with pytest.raises(fedrac.BadInput, match="has no best policy"):
        fedrac.evaluate(tmp_path, best=True)
