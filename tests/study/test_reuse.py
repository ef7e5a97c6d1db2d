"""What a study's folder holds is reused only if it is whole, and said to be stale if it is."""

import shutil
from pathlib import Path

import pytest
from helpers import TESTS, assert_same_arrays
from probes import Gauge

import fedrac
from fedrac.core.errors import BadInput
from fedrac.store.provenance import versions
from fedrac.study import outputs

ONE_RUN = {"preset": "mountain-cars", "study.seeds": 1}


@pytest.mark.parametrize(
    "cut",
    [lambda lines: lines[0], lambda lines: lines[0] + lines[2], lambda lines: lines[0][:40]],
    ids=["at the end", "in the middle", "within a line"],
)
def test_a_run_with_cut_metrics_is_run_again(run_study, cut):
    first = run_study(ONE_RUN)
    metrics = (run := first.folder / first.summary[0]["folder"]) / "metrics.jsonl"
    metrics.write_text(cut(metrics.read_text().splitlines(keepends=True)))
    assert run_study(ONE_RUN).summary == first.summary
    assert_same_arrays(run, run.with_suffix(".cut"))


def test_a_run_with_damaged_metrics_is_named(run_study):
    first = run_study(ONE_RUN)
    metrics = first.folder / first.summary[0]["folder"] / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"round": 2', '"round": "2"'))
    with pytest.raises(BadInput, match=r"metrics\.jsonl is damaged in line 2"):
        run_study(ONE_RUN)


@pytest.mark.parametrize("package", ["fedrac", "jax"])
def test_after_an_upgrade_runs_are_stale_until_they_are_run_again(
    run_study, monkeypatch, caplog, package
):
    [row] = run_study(ONE_RUN).summary
    old = f"{package} {versions()[package]}"
    monkeypatch.setitem(versions(), package, f"{versions()[package]}0")

    study = run_study(ONE_RUN, {"study.seeds": 2})
    assert [row["stale"] for row in study.summary] == [old, None]
    assert f"1 of 2 runs are stale: they were made with {old}." in caplog.text
    assert "Stale runs" in (study.folder / "report.html").read_text(encoding="utf-8")

    study = run_study(ONE_RUN, {"study.seeds": 2, "study.rerun_stale": True})
    assert [row["stale"] for row in study.summary] == [None, None]
    assert list(study.folder.glob("runs/*.*")) == [study.folder / f"{row['folder']}.stale"]
    assert "Stale runs" not in (study.folder / "report.html").read_text(encoding="utf-8")


def test_a_released_study_keeps_its_folders_and_is_said_to_be_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "draw_panel", lambda *_: [])
    folder = shutil.copytree(TESTS / "released/study-1", tmp_path / "study")
    before = {path: path.read_bytes() for path in folder.glob("runs/*/*")}
    study = fedrac.run_study(folder / "orders.toml", folder)
    assert {path: path.read_bytes() for path in folder.glob("runs/*/*")} == before
    assert {(row["status"], row["stale"]) for row in study.summary} == {
        ("done", "an earlier fedrac")
    }


class Priced(Gauge):
    def __init__(self, file):
        super().__init__(pay=float(Path(file).read_text()))


def test_a_run_is_not_reused_after_its_environments_data_has_changed(run_study, tmp_path):
    (prices := tmp_path / "prices").write_text("1")
    source = {"population": {"env": Priced, "kwargs": {"file": str(prices)}}, "study": {"seeds": 1}}
    first = run_study(source)
    assert run_study(source).summary == first.summary and not list(first.folder.glob("runs/*.*"))
    prices.write_text("4")
    assert run_study(source).summary[0]["final"] == pytest.approx(4 * first.summary[0]["final"])
    assert len(list(first.folder.glob("runs/*.changed"))) == 1


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "study.json", "replays.json"])
def test_a_study_overwrites_no_file_of_the_users(name, run_study, tmp_path):
    (mine := tmp_path / "out" / name).parent.mkdir()
    mine.write_text('{"format_version": 1, "mine": true}')
    with pytest.raises(BadInput):
        run_study({"population": {"env": Gauge}, "study": {"seeds": 1}})
    assert "mine" in mine.read_text()
