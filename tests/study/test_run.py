import csv
import errno
import os
import signal
import subprocess

import pytest
from helpers import (
    FEDRAC,
    SMALL,
    assert_same_arrays,
    children_of,
    flags,
    is_running,
    rounds_logged,
    small,
    small_on,
    train_here,
    wait_for,
)
from probes import Faulty

from fedrac.backends.pool import Pool
from fedrac.core.errors import BadInput
from fedrac.store.folder import locked
from fedrac.store.metrics import read_metrics
from fedrac.study.folder import StudyFolder


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("runs/*/checkpoint.safetensors")}


def test_runs_equal_single_runs_and_a_wider_study_reuses_them(run_study, study_file, tmp_path):
    first = run_study(study_file('study = { seeds = 1, grid.federation.order = ["two-stage"] }'))
    [row] = first.summary
    single = train_here(small({"federation.order": "two-stage"}), tmp_path / "single")
    assert_same_arrays(first.folder / row["folder"], single.folder)
    assert (row["final"], row["worst"]) == (single.mean_return, single.worst_return)
    before = stamps(first.folder)

    wider = run_study(
        study_file('federation.order = "two-stage"', "wider.toml"),
        {"study.seeds": 2, "study.references": ["alone", "pooled"]},
    )
    assert [row["status"] for row in wider.summary] == 6 * ["done"]
    assert len(stamps(wider.folder)) == 6
    assert before.items() < stamps(wider.folder).items()
    for row in wider.summary:  # equal budgets, after the rollouts that calibrate
        drawn = {c for line in read_metrics(wider.folder / row["folder"]) for c in line["clients"]}
        assert row["steps"] == 128 * (3 * 3 + (len(drawn) if row["arm"] == "alone" else 3))
    assert [row["bytes"] for row in wider.summary if row["arm"] == "alone"] == [0, 0]


def test_a_client_that_hangs_is_left_out_as_under_train(run_study, tmp_path):
    def with_fault(fault):
        brief = {"federation.rounds": 1, "federation.clients_per_round": 4, "population.timeout": 1}
        brief["evaluation.references"] = []  # each would wait for the hang again
        return brief | {"population.vary.fault.values": ["none", "none", "none", fault]}

    study = run_study({"population.env": Faulty, "study.seeds": 1}, with_fault("hangs"), Pool)
    [row] = study.summary
    assert (row["status"], row["clients_scored"]) == ("done", 3)
    single = train_here(small_on(Faulty, with_fault("raises")), tmp_path / "single")
    assert_same_arrays(study.folder / row["folder"], single.folder)
    assert "of 3 in 4 clients" in (study.folder / "report.html").read_text(encoding="utf-8")


def test_a_full_disk_stops_the_study_and_names_the_file(run_study, monkeypatch):
    def fill_up(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(BadInput, match=r"out/study\.json: No space left.*same command"):
        run_study("mountain-cars", {"study.seeds": 1})


def test_a_failed_run_is_tried_again(run_study, study_file, plan):
    _, [job] = plan("study.seeds = 1", SMALL)
    job.path.mkdir(parents=True)
    (in_the_way := job.path / "tensorboard").touch()
    assert run_study(study_file("study.seeds = 1")).summary[0]["status"] == "failed"
    in_the_way.unlink()
    assert run_study(study_file("study.seeds = 1")).summary[0]["status"] == "done"


def test_an_arm_whose_environment_is_wrong_stops_the_study_before_any_run(
    run_study, study_file, tmp_path
):
    arms = [{"name": "sound"}, {"name": "typo", "population.kwargs.shfit": 1}]
    with pytest.raises(BadInput, match=r"(?s)In the arm 'typo'.*shfit"):
        run_study(study_file(""), {"study.arms": arms})
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_in_use_or_holds_a_single_run_is_refused(run_study, tmp_path):
    with locked(tmp_path / "out"), pytest.raises(BadInput, match="Another process"):
        run_study("mountain-cars")
    (tmp_path / "out" / "config.toml").touch()
    with pytest.raises(BadInput, match="holds a single run"):
        run_study("mountain-cars")


def test_the_command_survives_an_interrupt_and_exits_with_1_after_a_failure(study_file, tmp_path):
    long = {"federation.rounds": 100, "evaluation.every": 50}
    source, out = study_file('[study]\nseeds = 1\nreferences = ["alone"]'), tmp_path / "out"
    command = [*FEDRAC, "study", source, "--out", out, "--workers=1", *flags(SMALL | long)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        [run] = wait_for(lambda: list(out.glob("runs/*")))
        workers = children_of(process.pid)
        wait_for(lambda: rounds_logged(run) >= 5)
        process.send_signal(signal.SIGINT)
        _, words = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "The same command continues" in words and "Traceback" not in words
    assert rounds_logged(run) < 100
    wait_for(lambda: not any(map(is_running, workers)))

    manifest = StudyFolder(out).read_manifest()
    (doomed := out / "runs" / manifest.arms[1].runs[0]).mkdir()
    (doomed / "tensorboard").touch()
    again = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert again.returncode == 1
    assert "1 of 2 runs failed" in again.stderr and "1/2 runs done, 1 failed" in again.stderr
    assert "alone against actor-first" in again.stdout
    with (out / "summary.csv").open() as summary:
        assert [row["status"] for row in csv.DictReader(summary)] == ["done", "failed"]
    assert_same_arrays(run, train_here(small(long), tmp_path / "unbroken").folder)
