"""What release c17767d stored opens whole, and goes on. Never write these folders again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import resume_here
from safetensors.numpy import load_file

import fedrac
from fedrac.personal.page import write_personal_report
from fedrac.report.run_page import write_run_report
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import RunFolder
from fedrac.store.personal import PersonalFolder

pytestmark = pytest.mark.usefixtures("no_workers")

HERE = Path(__file__).parent / "release-2"
RUNS = [
    *("context", "masks", "controller-start", "per-client"),
    *("differential-privacy", "secure-aggregation"),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_scores_as_it_did_and_stays_as_it_is(name, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    before, stored = contents(folder), json.loads((folder / "evaluation.json").read_text())
    scored = fedrac.evaluate(folder, last=True, workers=1)
    assert scored["mean_return"] == pytest.approx(stored["mean_return"], rel=1e-3)
    weights = load_file(folder / "policy.safetensors")["actor/0/weights"]
    assert (fedrac.load_policy(folder).layers[0][0] == weights).all()
    write_run_report(folder).unlink()
    assert contents(folder) == before


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_and_then_hands_over_its_best(name, tmp_path):
    folder = RunFolder(shutil.copytree(HERE / name, tmp_path / "run"))
    done = folder.read_evaluation()["round"]
    if name == "differential-privacy":  # one more round needs more budget
        epsilon = folder.read_config().privacy.epsilon
        text = folder.config.read_text()
        folder.config.write_text(text.replace(f"epsilon = {epsilon}", "epsilon = 100"))
    run = resume_here(folder.path, rounds=done + 1)
    assert [record["round"] for record in run.metrics] == list(range(1, done + 2))
    kept = read_best_evaluation(folder) or folder.read_evaluation()
    assert run.mean_return == kept["mean_return"]
    assert fedrac.evaluate(folder.path, workers=1)["mean_return"] == pytest.approx(run.mean_return)


def test_a_personalisation_opens_whole(tmp_path):
    folder = PersonalFolder(shutil.copytree(HERE / "personalisation", tmp_path / "own"))
    assert write_personal_report(folder).is_file()
    after = folder.read_finished().summary.after
    assert fedrac.evaluate(folder.path, workers=1)["mean_return"] == pytest.approx(after, rel=1e-3)
    biases = load_file(folder.policy(2))["actor/0/biases"]
    assert (fedrac.load_policy(folder.path, client=2).layers[0][1] == biases).all()
