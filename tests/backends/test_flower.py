"""The Flower app on a real federation, and its two halves with the messages carried by hand."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, TESTS, assert_same_arrays, small, train_here
from safetensors.numpy import load_file

import fedrac
from fedrac.backends.flower import backend
from fedrac.backends.flower.node import answer
from fedrac.backends.local import inline
from fedrac.config.layers import nested
from fedrac.config.sources import to_toml
from fedrac.runs.flower import train_on_nodes
from fedrac.runs.resolve import resolve
from fedrac.store.metrics import read_metrics

TWO = {"population.clients": 2, "federation.clients_per_round": 2, "federation.rounds": 2}


def node_configs(settings, folder):
    config, clients = resolve(small(settings))
    return [
        {"fedrac.site": site, "fedrac.env": config.population.env}
        | {"fedrac.kwarg.shift": params["shift"], "fedrac.out": str(folder / f"{site}.safetensors")}
        for site, params in enumerate(clients)
    ]


@pytest.mark.flower
def test_a_real_federation_gives_a_local_runs_arrays(tmp_path):
    """In a namespace with only loopback, so that nothing could call out."""
    programs = Path(os.environ.get("FEDRAC_TEST_FLOWER", TESTS.parent / ".venv-flower")) / "bin"
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated += ["--map-root-user"] * (os.geteuid() != 0)
    if not (programs.is_dir() and shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("it needs `make flower`, unshare and ip")
    settings = TWO | {"federation.strategy": "scaffold", "evaluation.every": 0}
    app = shutil.copytree(TESTS.parent / "examples/flower", tmp_path / "app")
    table = nested(SMALL | settings | {"sites.wait": 300, "sites.deadline": 300})
    (app / "settings.toml").write_text(to_toml({"preset": "mountain-cars"} | table))
    nodes = [
        " ".join(f"{key}={value!r}" for key, value in node.items())
        for node in node_configs(settings, tmp_path)
    ]
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every message compiles JAX's source
    train = [programs / "python", "-m", "fedrac", "train", "app/settings.toml", "--out=local"]
    federate = ["sh", "-c", 'ip link set lo up && exec bash app/try.sh "$@"', "sh", *nodes]
    for command in ([*train, "--workers=1"], [*isolated, *federate]):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1800
        )
        assert result.returncode == 0, result.stdout + result.stderr

    run = tmp_path / "runs/flower"
    assert [line["clients"] for line in read_metrics(run)] == [[0, 1]] * 2, result.stdout
    assert_same_arrays(run, tmp_path / "local")
    for site in (0, 1):
        final = load_file(tmp_path / f"{site}.safetensors")
        np.testing.assert_equal(final, load_file(run / "policy.safetensors"))


class ByHand:
    """As on Flower, every message meets a new host."""

    def __init__(self, configs):
        self.online, self.kinds = dict(enumerate(configs, 100)), []

    def nodes(self):
        return list(self.online)

    def send(self, envelopes, seconds):
        self.kinds.append(next(iter(envelopes.values()))["kind"])
        return {n: answer(self.online[n], envelope, inline) for n, envelope in envelopes.items()}


def test_nodes_that_remember_nothing_give_the_simulated_run_and_resume_it(tmp_path, caplog):
    settings = TWO | {"federation.exchanges": 2, "diagnostics.every": 1}
    courier = ByHand(node_configs(settings, tmp_path))
    train_on_nodes(small(settings | {"federation.rounds": 1}), tmp_path / "run", courier)
    run = train_on_nodes(small(settings), tmp_path / "run", courier)
    local = train_here(small(settings), tmp_path / "local")
    assert_same_arrays(run.folder, local.folder)
    assert (run.mean_return, run.metrics[1]["kappa"]) == (
        local.mean_return,
        local.metrics[1]["kappa"],
    )
    assert "collect the round's rollout again" in caplog.text
    assert [line["round"] for line in read_metrics(tmp_path / "1-site-1")] == [1, 2]


def test_unfit_nodes_are_named_and_one_that_restarts_returns(tmp_path, caplog):
    class Restarting(ByHand):
        def send(self, envelopes, seconds):
            replies = super().send(envelopes, seconds)
            said.append(repr(replies))
            if self.kinds[-3:] == ["hello", "task", "task"]:  # after the first round
                self.online[200] = self.online.pop(101, None) or self.online[200]
            return replies

    sound, said = node_configs(TWO, tmp_path), []
    unfit = {
        "has no fedrac.site": {"partition-id": 0},
        "Did you mean 'kwarg.shift'": sound[1] | {"fedrac.kwargs.shift": 1},
        "no argument 'patient'": sound[1] | {"fedrac.kwarg.patient": 1},
        "fedrac.site=0 is another node's": sound[0],
        "is not below 2": sound[0] | {"fedrac.site": 2},
    }
    settings = TWO | {"evaluation.every": 0, "federation.quorum": 1.0}
    run = train_on_nodes(small(settings), tmp_path / "run", Restarting([*sound, *unfit.values()]))
    assert [line["clients"] for line in run.metrics] == [[0, 1]] * 2
    assert all(words in caplog.text for words in [*unfit, "Node 200 has joined as site 1"])
    assert "patient" not in "".join(said)


def test_without_its_nodes_a_run_fails_and_can_be_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "SECONDS_BETWEEN_LOOKS", 0.01)
    with pytest.raises(fedrac.BadInput, match="hundreds of exchanges"):
        train_on_nodes(small(TWO | {"federation.start": "controller"}), tmp_path, ByHand([]))
    with pytest.raises(fedrac.BadInput, match="not implemented on Flower"):
        train_on_nodes(small({"privacy.secure_aggregation": True}), tmp_path, ByHand([]))
    with pytest.raises(fedrac.BadInput, match=r"federation\.compression sends only"):
        train_on_nodes(small({"federation.compression": 8}), tmp_path, ByHand([]))
    config = small(TWO | {"sites.wait": 0.1, "sites.deadline": 0.1})
    with pytest.raises(fedrac.RunFailed, match="2 of the 2 have no node online"):
        train_on_nodes(config, tmp_path / "run", ByHand([]))
    run = train_on_nodes(config, tmp_path / "run", ByHand(node_configs(TWO, tmp_path)[:1]))
    assert [line["clients"] for line in run.metrics] == [[0]] * 2
