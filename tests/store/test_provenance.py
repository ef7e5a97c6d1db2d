import json
import shutil
from pathlib import Path

import jax
import llvmlite
from helpers import resume_here, small, train_here

import fedrac
from fedrac.store import provenance
from fedrac.store.provenance import cpu_type, read_stages, source_hash


def test_a_run_records_what_made_it_and_a_resume_elsewhere_adds_to_that(tmp_path, monkeypatch):
    folder = train_here(small({"federation.rounds": 1}), tmp_path).folder
    [first] = read_stages(resume_here(folder, rounds=2).folder)
    assert first.cpu and first.versions["jax"] == jax.__version__
    assert first.versions["llvmlite"] == llvmlite.__version__
    assert first.versions["fedrac"].startswith(f"{fedrac.__version__}+")

    monkeypatch.setattr(provenance, "_cpu", lambda: "another")
    assert read_stages(resume_here(folder).folder) == [first]  # there was nothing left to run
    stored = json.loads((resume_here(folder, rounds=3).folder / "provenance.json").read_text())
    assert stored["format_version"] == 1
    assert [(s["first_round"], s["cpu"]) for s in stored["stages"]] == [
        (1, first.cpu),
        (3, "another"),
    ]


def test_two_generations_of_one_name_are_told_apart():
    cpuinfo = "processor\t: 0\ncpu family\t: 25\nmodel\t\t: {}\nmodel name\t: AMD EPYC\n\n"
    assert cpu_type(cpuinfo.format(1) * 2) == "AMD EPYC, cpu family 25, model 1"
    assert cpu_type(cpuinfo.format(17)) == "AMD EPYC, cpu family 25, model 17"
    assert cpu_type("model name\t: ARMv7 Processor rev 4\n") == "ARMv7 Processor rev 4"


def test_the_source_counts_where_it_can_change_a_result(tmp_path):
    package = Path(fedrac.__file__).parent
    copy = shutil.copytree(package, tmp_path / "copy", ignore=lambda *_: ["__pycache__"])
    (copy / "report/drawing.py").write_text("")
    assert source_hash(copy) == source_hash(package)
    (copy / "learners/advantages.py").write_text("")
    assert source_hash(copy) != source_hash(package)
