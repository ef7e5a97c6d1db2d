"""Studies from a dict or a Config, with classes and functions that no file names."""

import os
import subprocess
import sys
from functools import partial

import pytest
from helpers import TESTS, assert_same_arrays, small, small_on, train_here
from probes import Counter

import fedrac
from fedrac.backends.pool import Pool
from fedrac.core.errors import BadInput
from fedrac.study.identity import fingerprint
from fedrac.study.plan import plan_study
from fedrac.study.spec import read_spec

NOTEBOOK = """
import dataclasses, enum, fedrac, numpy as np

RATE, TABLE, UNUSED = 0.5, np.arange(2000), 0
Kind = enum.Enum("Kind", "slow fast")

@dataclasses.dataclass
class Limits:
    top: float = 4.0

def helper(x, power=2):
    return x**power * RATE if x else helper(1)

class Base(fedrac.FedAvg):
    names = {"one", "two", "three"}

    @staticmethod
    def floor():
        return -11

    @property
    def limit(self):
        return Limits().top, Kind.slow

class Rule(Base):
    def aggregate(self, weights, updates, memory):
        return super().aggregate([helper(w) + TABLE[1000] + 7 for w in weights], updates, memory)
"""


def in_a_notebook(text):
    exec(compile(text, "<cell>", "exec", dont_inherit=True), names := {"__name__": "__main__"})
    return names["Rule"]


def slowed(rate):
    class Slowed(fedrac.FedAvg):
        def aggregate(self, weights, updates, memory):
            mean, memory = super().aggregate(weights, updates, memory)
            return weights + rate * (mean - weights), memory

    return Slowed


def planned(source, folder, settings=None):
    return plan_study(read_spec(source, settings), folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.5", "0.6"),
        ("+ 7", "- 7"),
        ("power=2", "power=3"),
        ("4.0", "5.0"),
        ("-11", "-12"),
        ('"three"', '"four"'),
        ("slow fast", "fast slow"),
        ("np.arange(2000)", "np.arange(2000) + (np.arange(2000) == 1000)"),
    ],
)
def test_a_fingerprint_follows_all_that_the_code_uses(old, new):
    assert fingerprint(in_a_notebook(NOTEBOOK.replace(old, new))) != fingerprint(
        in_a_notebook(NOTEBOOK)
    )


def test_a_fingerprint_is_the_same_in_another_process_and_after_use():
    moved = "# a comment\n\n" + NOTEBOOK.replace("(2000), 0", "(2000), 1")
    use = "from fedrac.study.identity import *\nRule(fedrac.Config()).limit"
    script = f"{moved}\n{use}\nprint(fingerprint(Rule))"
    other = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=other, text=True)
    assert printed.strip() == str(fingerprint(in_a_notebook(NOTEBOOK)))


def test_a_class_and_its_name_are_one_run(tmp_path):
    by_name = {"population.env": "probes:Counter", "import_path": TESTS}
    sources = [
        by_name,
        {"population": {"env": Counter}},
        fedrac.Config(population={"env": Counter}),
    ]
    assert len({planned(source, tmp_path)[1][0].path for source in sources}) == 1


def test_code_in_a_grid_gets_readable_labels_and_can_be_the_baseline(tmp_path):
    half, tenth = slowed(0.5), slowed(0.1)
    grid = {
        "federation.strategy": ["fedavg", half, tenth],
        "population.env": [lambda: Counter(3), lambda: Counter(4), partial(Counter, length=9)],
    }
    manifest, jobs = planned({"study": {"grid": grid, "baseline": tenth, "seeds": 1}}, tmp_path)
    arms = manifest.arms
    assert [arm.population for arm in arms[::3]] == [
        "env=lambda",
        "env=lambda (2)",
        "env=Counter(length=9)",
    ]
    assert [(arms[a].label, arms[b].label) for a, b in manifest.pairs[:2]] == [
        ("fedavg", "Slowed (2)"),
        ("Slowed", "Slowed (2)"),
    ]
    assert len({job.path for job in jobs}) == 9


def test_options_are_swept_and_references_drop_all_that_federates(tmp_path):
    federation = {"strategy": slowed(1), "aggregator": "median", "server_optimizer": "adam"}
    study = {"seeds": 1, "references": ["alone", "pooled"], "grid.federation.options.k": [0, 2]}
    manifest, jobs = planned(
        {"preset": "mountain-cars", "federation": federation}
        | {f"study.{key}": value for key, value in study.items()},
        tmp_path,
    )
    assert [arm.label for arm in manifest.arms] == ["k=0", "k=2", "alone", "pooled"]
    assert [job.config.federation.options for job in jobs[:2]] == [{"k": 0}, {"k": 2}]
    assert [job.config.federation.aggregator for job in jobs] == 2 * ["median"] + 2 * ["mean"]


def test_a_config_cannot_change_its_preset(tmp_path):
    with pytest.raises(BadInput, match="give a dict"):
        planned(small(), tmp_path, {"study.grid.preset": ["hoppers", "mountain-cars"]})


def test_classes_run_on_workers_and_are_known_again(run_study, tmp_path):
    def source(rate):
        arms = [{"name": "plain"}, {"name": "slow", "federation.strategy": slowed(rate)}]
        return {"population.env": lambda: Counter(), "study": {"seeds": 1, "arms": arms}}

    first = run_study(source(0.5), pool=Pool)
    assert [row["status"] for row in first.summary] == ["done", "done"]
    slow = first.folder / first.summary[1]["folder"]
    single = train_here(small_on(Counter, {"federation.strategy": slowed(0.5)}), tmp_path / "one")
    assert_same_arrays(slow, single.folder)

    for file in slow.glob("*.safetensors"):  # as if it had been killed before its first save
        file.unlink()
    (slow / "metrics.jsonl").unlink()
    assert run_study(source(0.5)).summary == first.summary
    assert run_study(source(0.25)).summary[1]["folder"] != first.summary[1]["folder"]
