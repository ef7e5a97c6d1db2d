import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import (
    FEDRAC,
    SMALL,
    TESTS,
    assert_same_arrays,
    children_of,
    cli,
    flags,
    is_running,
    resume_here,
    rounds_logged,
    small,
    small_on,
    train_here,
    wait_for,
)

import fedrac
from fedrac.backends.dask.bundle import Bundle
from fedrac.backends.dask.cluster import on_cluster
from fedrac.config.sources import build_config
from fedrac.federation.outcomes import FailureCode
from fedrac.federation.tasks import Describe
from fedrac.runs.remote import run_remotely
from fedrac.runs.resolve import resolve
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.metrics import read_metrics

ROADS = '''
import os, time
from pathlib import Path
import gymnasium as gym
from road_parts.gravity import read_gravity

class Road(gym.Wrapper):
    """While the file `gate` exists, a step leaves its process id there and waits."""

    def __init__(self, map, gate=""):
        super().__init__(gym.make("Pendulum-v1", g=read_gravity(map), max_episode_steps=50))
        self.gate = Path(gate or "no gate")

    def step(self, action):
        if self.gate.exists():
            self.gate.with_suffix(f".{os.getpid()}").touch()
        while self.gate.exists():
            time.sleep(0.05)
        return self.env.step(action)
'''


@pytest.fixture
def roads(tmp_path):
    """Settings for a user's module, which imports a package beside it and reads maps."""
    home = tmp_path / "home"
    (home / "road_parts").mkdir(parents=True)
    (home / "roads.py").write_text(ROADS)
    (home / "road_parts/gravity.py").write_text("read_gravity = lambda p: float(open(p).read())")
    (home / "private.py").write_text("not for the cluster")
    (home / "maps").mkdir()
    for number in range(4):
        (home / f"maps/{number}.osm").write_text(str(6 + number))
    own = {"population.env": "roads:Road", "population.maps": str(home / "maps")}
    yield lambda more=None: build_config({"import_path": str(home)}, SMALL | own | (more or {}))
    for name in ("roads", "road_parts", "road_parts.gravity"):
        sys.modules.pop(name, None)


def test_the_command_line_gives_a_local_runs_arrays(empty_cluster, roads, tmp_path):
    """Environments that are kept alive only match if every client stays in one process."""
    cluster = empty_cluster
    cluster.add_worker("--no-nanny", "--nthreads=2")
    cluster.add_worker()
    more = {"population.keep_alive": True, "federation.strategy": "scaffold"}
    config = roads(more | {"federation.rounds": 6})
    train_here(config, tmp_path / "local")
    cluster.wait_for_workers(2)
    where = f"--scheduler={cluster.address}", f"--out={tmp_path / 'dask'}"
    result = cli("train", tmp_path / "local/config.toml", *where)
    assert result.returncode == 0, result.stderr
    assert_same_arrays(tmp_path / "dask", tmp_path / "local")

    def still_working():
        children = ",".join(map(str, children_of(cluster.processes[-1].pid)))
        return (
            b"fedrac.backends.worker"
            in subprocess.run(["ps", "-fwwp", children], capture_output=True).stdout
        )

    wait_for(lambda: not list(cluster.folder.glob("*/*/fedrac-*")) and not still_working())


def test_an_interrupted_run_leaves_nothing_running_on_the_workers(cluster, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    (tmp_path / "run.toml").touch()
    settings = SMALL | {"population.env": "probes:Launcher", "import_path": TESTS}
    settings |= {"population.kwargs.pids": pids, "population.kwargs.fault": "hangs"}
    command = [*FEDRAC, "train", "run.toml", *flags(settings), f"--scheduler={cluster.address}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_for(lambda: len(list(pids.iterdir())) > SMALL["population.clients"])
        finally:
            process.terminate()
    assert not any(is_running(path.name) for path in pids.iterdir())


def test_a_study_on_a_cluster_writes_a_local_studys_tables(cluster, tmp_path):
    orders = {"study.seeds": 2, "study.grid.federation.order": ["critic-first", "actor-first"]}
    fedrac.run_study("mountain-cars", tmp_path / "local", settings=SMALL | orders, workers=1)
    where = f"--scheduler={cluster.address}", f"--out={tmp_path / 'dask'}"
    result = cli("study", "mountain-cars", *flags(SMALL | orders), *where)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "dask/summary.csv").read_text().count(",done,") == 4
    for table in ("summary.csv", "differences.csv"):
        assert (tmp_path / "dask" / table).read_text() == (tmp_path / "local" / table).read_text()


def test_masked_sums_find_their_keys_again_on_a_cluster(cluster, tmp_path):
    config = small({"privacy.secure_aggregation": True, "federation.rounds": 1})
    run = fedrac.train(config, tmp_path / "dask", scheduler=cluster.client, progress=False)
    local = train_here(config, tmp_path / "local")
    assert_same_arrays(run.folder, local.folder)
    assert run.mean_return == local.mean_return and not run.metrics[0]["left_out"]


def test_an_interrupted_study_keeps_the_progress_of_its_runs(cluster, tmp_path):
    settings = SMALL | {"study.seeds": 1, "federation.rounds": 100_000}
    where = f"--scheduler={cluster.address}", f"--out={tmp_path / 'study'}"
    with subprocess.Popen([*FEDRAC, "study", "mountain-cars", *flags(settings), *where]) as study:
        try:
            [checkpoint] = wait_for(lambda: list(tmp_path.glob("study/runs/*/checkpoint.*")))
            fetched = load_checkpoint(checkpoint).round  # all that a kill would have left
            [remote] = cluster.folder.glob("*/*/fedrac-*/.run-*/checkpoint.*")
            wait_for(lambda: load_checkpoint(remote).round > fetched)
        finally:
            study.terminate()
    done = load_checkpoint(checkpoint).round
    kept = list(read_metrics(checkpoint.parent))[:done]
    assert done > fetched > 0

    config = small({"federation.rounds": done + 2})
    resumed = resume_here(checkpoint.parent, done + 2)
    assert resumed.metrics[:done] == kept  # with their seconds, so they were not run again
    assert_same_arrays(resumed.folder, train_here(config, tmp_path / "local").folder)


def test_whole_runs_start_resume_and_fail_on_workers(cluster, roads, tmp_path):
    train_here(roads({"federation.rounds": 1}), tmp_path / "resumed")
    train_here(roads(), tmp_path / "local")
    table = tmp_path / "fleet.csv"
    table.write_text("map\n" + "".join(f"{tmp_path}/home/maps/{n}.osm\n" for n in range(4)))
    tuned = {"population.maps": "", "population.table": str(table)}
    tuned |= {"start_from": str(tmp_path / "local")}
    train_here(roads(tuned), tmp_path / "tuned-local")
    jobs = {
        "fresh": roads(),
        "resumed": roads(),
        "tuned": roads(tuned),
        "lost": roads({"population.env": "only_here:Road"}),
    }
    endings = run_remotely(cluster.client, [(c, tmp_path / n) for n, c in jobs.items()])
    errors = {job: ending.error for job, ending in endings}

    assert cluster.client.status == "running"
    assert [errors[job] for job in range(3)] == [None] * 3
    assert "no module 'only_here'" in errors[3] and "worker at tcp://127.0.0.1" in errors[3]
    assert not (tmp_path / "lost").exists()
    for remote, local in [("fresh", "local"), ("resumed", "local"), ("tuned", "tuned-local")]:
        assert_same_arrays(tmp_path / remote, tmp_path / local)
        assert [line["round"] for line in read_metrics(tmp_path / remote)] == [1, 2, 3]
        assert len(list((tmp_path / remote / "tensorboard").iterdir())) == 1
        for name, parse in [("config.toml", tomllib.loads), ("evaluation.json", json.loads)]:
            one, other = (parse((tmp_path / run / name).read_text()) for run in (remote, local))
            assert one == other


def test_a_whole_run_leaves_out_a_client_that_hangs(cluster, tmp_path):
    faults = {"population.vary.fault.values": ["none", "none", "none", "hangs"]}
    brief = {"population.timeout": 1.0, "federation.rounds": 1, "evaluation.references": []}
    config = small_on("probes:Faulty", faults | brief)
    [(_, ending)] = run_remotely(cluster.client, [(config, tmp_path)])
    assert ending.error is None and "Client 3" in ending.warnings[0]
    [record] = read_metrics(tmp_path)
    assert [entry["client"] for entry in record["eval_left_out"]] == [3]


def test_workers_die_in_mid_round_join_late_or_have_another_version(empty_cluster, roads, tmp_path):
    cluster, gate = empty_cluster, tmp_path / "gate"
    config = roads({"population.kwargs.gate": str(gate), "federation.order": "two-stage"})
    train_here(config, tmp_path / "local")

    def after_round(record):
        if record["round"] == 1:
            gate.touch()
            shutil.rmtree(tmp_path / "home")  # from here on, only the bundle has these files

    with ThreadPoolExecutor(1) as thread:
        options = {"scheduler": cluster.address, "callback": after_round, "progress": False}
        run = thread.submit(fedrac.train, config, tmp_path / "dask", **options)
        first = cluster.add_worker()
        wait_for(lambda: run.done() or list(tmp_path.glob("gate.*")))
        child = int(next(tmp_path.glob("gate.*")).suffix[1:])
        first.kill()
        wait_for(lambda: not is_running(child))
        gate.unlink()
        assert rounds_logged(tmp_path / "dask") == 1
        late = cluster.add_worker()
        assert not any(line["left_out"] for line in run.result(200).metrics)
    assert_same_arrays(tmp_path / "dask", tmp_path / "local")

    late.kill()
    cluster.wait_for_workers(0)
    older = tmp_path / "older/fedrac-0.0.1.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: fedrac\nVersion: 0.0.1\n")
    cluster.add_worker(PYTHONPATH=str(older.parent))
    with pytest.raises(fedrac.BadInput, match=r"worker at tcp://127.* has fedrac 0\.0\.1, and"):
        fedrac.train(small(), tmp_path / "older-run", scheduler=cluster.address)


def test_another_mujoco_is_refused_only_by_a_run_that_uses_it(empty_cluster, tmp_path):
    (older := tmp_path / "older/mujoco-0.0.1.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: mujoco\nVersion: 0.0.1\n")
    empty_cluster.add_worker(PYTHONPATH=os.pathsep.join([str(older.parent), *sys.path]))
    config = build_config({}, SMALL | {"population.env": "gymnasium:make"})
    with on_cluster(
        config, [{"id": "CartPole-v1"}, {"id": "Hopper-v5"}], empty_cluster.address
    ) as run:
        [cart], [hopper] = (run([Describe(0, client)]) for client in (0, 1))
    assert cart.spaces and hopper.code == FailureCode.BAD_INPUT
    assert "has mujoco 0.0.1, and this machine has mujoco" in hopper.cause


def test_a_lost_scheduler_fails_the_run(empty_cluster, tmp_path, caplog):
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(fedrac.train, small(), tmp_path, scheduler=empty_cluster.address)
        wait_for(lambda: "Waiting for a worker" in caplog.text)
        empty_cluster.client.close()
        empty_cluster.scheduler.kill()
        with pytest.raises(fedrac.RunFailed, match="scheduler was lost"):
            run.result(200)


def test_an_unreachable_scheduler_is_bad_input(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "tcp://127.0.0.1:port", "", 8786):
            with pytest.raises(fedrac.BadInput, match="No Dask scheduler answers at"):
                fedrac.train(small(), tmp_path / "run", scheduler=address)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("by_name", [True, False])
def test_luggage_holds_what_the_run_reads_and_nothing_else(roads, tmp_path, monkeypatch, by_name):
    config = roads()
    if not by_name:
        monkeypatch.syspath_prepend(tmp_path / "home")
        population = config.population.model_copy(update={"env": __import__("roads").Road})
        config = config.model_copy(update={"population": population, "import_path": None})
    config, clients = resolve(config)
    bundle = Bundle()
    bundle.add_environment(config, clients)
    shutil.rmtree(tmp_path / "home")

    arrival = bundle.unpack(tmp_path / "worker")
    names = {path.name for path in arrival.root.rglob("*.*") if path.is_file()}
    assert names == {"roads.py", "gravity.py", "0.osm", "1.osm", "2.osm", "3.osm"}
    assert all(Path(arrival.params(client)["map"]).is_file() for client in clients)
    assert Path(f"{arrival.import_paths[0]}/roads.py").is_file()
