import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here
from safetensors import safe_open
from safetensors.numpy import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedrac import BadInput, RunFailed
from fedrac.config import load_config
from fedrac.store.folder import locked


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.strategy": "fedavg"},
        {"federation.strategy": "fedprox"},
        {"federation.strategy": "scaffold"},
        {"federation.strategy": "scaffold", "federation.order": "two-stage"},
        {"federation.statistics": "per-client"},
        {"federation.mode": "alone"},
    ],
    ids=str,
)
def test_four_rounds_and_a_resume_are_ten_rounds(settings, tmp_path):
    train_here(small(settings | {"federation.rounds": 10}), tmp_path / "whole")
    train_here(small(settings | {"federation.rounds": 4}), tmp_path / "parts")
    run = resume_here(tmp_path / "parts", rounds=10)
    assert_same_arrays(tmp_path / "whole", run.folder)
    assert [record["round"] for record in run.metrics] == list(range(1, 11))
    curve = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("kl")
    assert [point.value for point in curve] == pytest.approx([r["kl"] for r in run.metrics])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train_here(small(), tmp_path_factory.mktemp("finished")).folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.parametrize("every", [0, 1])
def test_evaluation_leaves_training_alone(every, finished, tmp_path):
    run = train_here(small({"evaluation.every": every}), tmp_path)
    assert ["eval_return" in record for record in run.metrics] == [bool(every)] * 3
    assert_same_arrays(finished, tmp_path)


def test_a_runs_own_settings_train_it_again(finished, tmp_path):
    assert_same_arrays(finished, train_here(load_config(finished / "config.toml"), tmp_path).folder)


def test_lines_past_the_checkpoint_and_torn_lines_are_dropped(copy):
    with (copy / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"round": 4, "format_version": 1}) + '\n{"round": 5, "env_st')
    resume_here(copy, rounds=5)
    lines = (copy / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["env_steps"] for line in lines] == [
        128 * (3 + 3 * n) for n in range(1, 6)
    ]


def test_a_run_killed_before_its_first_checkpoint_resumes(finished, tmp_path):
    shutil.copy(finished / "config.toml", tmp_path)
    assert_same_arrays(finished, resume_here(tmp_path).folder)


def test_a_full_disk_stops_the_run_and_loses_nothing(finished, tmp_path, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunFailed, match=r"No space left.*fedrac resume"):
        train_here(
            small(), tmp_path, lambda _: monkeypatch.setattr(Path, "write_bytes", write_half)
        )
    monkeypatch.undo()
    assert not list(tmp_path.glob(".*partial"))
    assert_same_arrays(finished, resume_here(tmp_path).folder)


def test_divergence_stops_the_run_at_the_last_good_state(tmp_path):
    with pytest.raises(RunFailed, match=r"diverged.*learning_rate"):
        train_here(small({"ppo.learning_rate": 1e6}), tmp_path)
    assert all(np.isfinite(array).all() for array in arrays(tmp_path).values())


def test_a_run_is_never_overwritten(copy):
    before = (copy / "config.toml").read_bytes()
    with pytest.raises(BadInput, match="fedrac resume"):
        train_here(small({"seed": 1}), copy)
    with pytest.raises(BadInput, match="3 rounds already"):
        resume_here(copy, rounds=2)
    with locked(copy), pytest.raises(BadInput, match="Another process"):
        resume_here(copy, rounds=4)
    assert (copy / "config.toml").read_bytes() == before


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_checkpoint_is_named(damage, copy):
    path = copy / "checkpoint.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=r"checkpoint\.safetensors is damaged"):
        resume_here(copy)


def test_a_newer_checkpoint_is_named(copy):
    path = copy / "checkpoint.safetensors"
    with safe_open(path, "numpy") as file:
        header = file.metadata()
    save_file({"new": np.zeros(1)}, path, header | {"format_version": "99"})
    with pytest.raises(BadInput, match="newer fedrac"):
        resume_here(copy)


def test_a_run_keeps_its_own_copy_of_the_table(tmp_path):
    table = tmp_path / "fleet.csv"
    table.write_text("shift\n-1\n0\n1\n")
    settings = {"population.table": table, "population.clients": None}
    train_here(small(settings), tmp_path / "whole")
    train_here(small(settings | {"federation.rounds": 1}), tmp_path / "parts")
    table.unlink()
    moved = (tmp_path / "parts").rename(tmp_path / "moved")
    assert_same_arrays(tmp_path / "whole", resume_here(moved, rounds=3).folder)


def test_a_new_run_can_start_from_a_trained_one(finished, tmp_path):
    start = {"start_from": finished, "ppo.learning_rate": 0, "population.clients": 3}
    run = train_here(small(start), tmp_path / "tuned")
    assert np.array_equal(arrays(run.folder)["actor"], arrays(finished)["actor"])
    assert run.metrics[0]["env_steps"] == 3 * 128  # it needs no calibration
    with pytest.raises(BadInput, match="hidden layers"):
        train_here(small(start | {"ppo.actor_hidden": [9]}), tmp_path / "wider")
    with pytest.raises(BadInput, match="observation space"):
        train_here(small_on("Pendulum-v1", start), tmp_path / "elsewhere")
