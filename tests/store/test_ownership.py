"""No command overwrites a file that fedrac did not write, or shows a client's own to others."""

import stat

import pytest
from helpers import resume_here, small, small_on, train_here

import fedrac
from fedrac.report.run_page import write_run_report
from fedrac.store.folder import RunFolder
from fedrac.store.ownership import unused_folder
from fedrac.store.warnings import read_warnings

MINE = '{"format_version": 1, "mine": true}'
RUN_FILES = [
    *("config.toml", "clients.json", "clients.table.csv", "evaluation.json", "best.json"),
    *(
        "references.json",
        "provenance.json",
        "warnings.json",
        "metrics.jsonl",
        "tensorboard",
        ".lock",
    ),
    *(f"{name}.safetensors" for name in ("policy", "best", "last", "shared", "checkpoint")),
    "best-checkpoint.safetensors",
]


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(MINE)
    return path


@pytest.mark.parametrize("name", RUN_FILES)
def test_train_refuses_a_folder_with_the_users_file_in_the_way(name, tmp_path):
    mine = put(tmp_path / name)
    with pytest.raises(fedrac.BadInput):
        train_here(small(), tmp_path)
    assert mine.read_text() == MINE


def test_other_files_stay_through_a_run_a_refusal_and_a_report(tmp_path):
    names = [
        "secret/key.json",
        "notes.txt",
        "tensorboard/events.out.tfevents.1.host",
        "report.html",
    ]
    mine = [put(tmp_path / name) for name in names]
    with pytest.raises(fedrac.BadInput, match="no argument"):
        train_here(small({"population.kwargs.nonsense": 1}), tmp_path)
    train_here(small(), tmp_path)
    with pytest.raises(fedrac.BadInput, match="did not write"):
        write_run_report(tmp_path)
    assert [file.read_text() for file in mine] == [MINE] * len(names)


def test_resume_keeps_a_file_that_the_user_has_added_since(tmp_path):
    train_here(small({"evaluation.every": 0}), tmp_path)
    mine = put(tmp_path / "last.safetensors")
    with pytest.raises(fedrac.BadInput, match="did not write"):
        resume_here(tmp_path, rounds=4)
    assert mine.read_text() == MINE


def test_the_default_folder_passes_over_one_with_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "runs/cars/evaluation.json")
    assert unused_folder("cars").name == "cars-2"


@pytest.mark.parametrize("privacy", [{"privacy.epsilon": 2}, {"privacy.secure_aggregation": True}])
def test_only_the_owner_reads_a_private_runs_clients(privacy, tmp_path):
    write_run_report(train_here(small(privacy), tmp_path).folder)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    open_to_others = {path.name for path in files if path.stat().st_mode & stat.S_IRWXO}
    policies = {f"{name}.safetensors" for name in ("policy", "best", "last")}
    assert len(files) > 8 and open_to_others <= {*policies, "provenance.json"}


def test_a_warning_is_in_the_runs_files_and_its_report(tmp_path):
    train_here(small_on("probes:Counter", {"population.kwargs.length": 1000}), tmp_path)
    assert any("kept alive" in warning for warning in read_warnings(RunFolder(tmp_path)))
    assert "kept alive" in write_run_report(tmp_path).read_text()
