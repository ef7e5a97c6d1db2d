"""`fedrac tune`, on a task whose better settings are known."""

import csv
from contextlib import contextmanager
from functools import partial

import pytest
from helpers import SMALL, TESTS

import fedrac
from fedrac.config import load_config
from fedrac.study import runner
from fedrac.study.tuning.space import default_space

GAUGES = SMALL | {
    "import_path": str(TESTS),
    "population.env": "probes:Gauge",
    "federation.rounds": 8,
}
RATES = {"tune.space": {"ppo": {"learning_rate": {"log_uniform": [0.001, 0.05]}}}, "tune.seeds": 3}


@pytest.fixture(autouse=True)
def jobs_run(monkeypatch):
    """Runs jobs in this process, which spares a worker's start for every rung."""
    run = []

    @contextmanager
    def here(jobs, *_):
        run.extend(jobs)
        yield ((index, runner._finish((job, False))) for index, job in enumerate(jobs))

    for module in "tuning.run", "run":
        monkeypatch.setattr(f"fedrac.study.{module}.launched", here)
    return run


tune = partial(fedrac.tune, progress=False)


def trials_in(folder):
    with (folder / "trials.csv").open() as file:
        return list(csv.DictReader(file))


def test_it_prunes_confirms_on_other_seeds_and_resumes(tmp_path, jobs_run):
    start = GAUGES | RATES | {"ppo.learning_rate": 1e-5, "tune.wave": 4}
    tuned = tune(start, tmp_path, trials=4)
    trials = trials_in(tmp_path)
    assert [trial["rounds"] for trial in trials] == ["8", "4", "2", "2"]
    assert [trial["status"] for trial in trials] == ["done", *["pruned"] * 3]
    assert tuned.kept and tuned.difference["seeds"] == 3
    assert {job.config.seed for job in jobs_run if "confirmation" in job.path.parts} == {1, 2, 3}
    best = load_config(tmp_path / "best.toml").ppo
    assert best.rate("actor", 1) == best.rate("critic", 1) == float(trials[0]["ppo.learning_rate"])

    jobs_run.clear()
    assert tune(start, tmp_path, trials=4) == tuned and not jobs_run
    tune(start, tmp_path, trials=5)
    assert {job.arm for job in jobs_run if "trials" in job.path.parts} == {"trial 4"}


def test_a_winner_that_loses_to_the_start_is_not_kept(tmp_path):
    slow = {"tune.space": {"ppo.learning_rate": {"values": [1e-6, -1]}}, "tune.seeds": 2}
    tuned = tune(GAUGES | slow | {"ppo.learning_rate": 0.02}, tmp_path, trials=6)
    assert not tuned.kept and load_config(tmp_path / "best.toml").ppo.learning_rate == 0.02
    assert "greater than or equal to 0" in trials_in(tmp_path)[-1]["error"]


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ({"ppo.gama": {"uniform": [0.9, 1]}}, "Did you mean 'ppo.gamma'"),
        ({"federation.rounds": {"values": [1, 2]}}, "scored alike"),
        ({"ppo.gamma": [0.9, 1]}, "give one of"),
    ],
)
def test_a_bad_space_is_refused_before_any_run(space, words, tmp_path, jobs_run):
    with pytest.raises(fedrac.BadInput, match=words):
        tune(GAUGES | {"tune.space": space}, tmp_path)
    assert not jobs_run


def test_the_default_space_searches_the_rate_that_matters():
    space = default_space(fedrac.Config(preset="fleet"))
    assert "ppo.learning_rate" not in space
    assert space["federation.server_learning_rate"].log_uniform == [0.0004, 0.01]
