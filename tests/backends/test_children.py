"""An environment may start processes, and none outlives the run."""

import multiprocessing
import signal
import subprocess
from functools import partial

import gymnasium as gym
import pytest
from helpers import FEDRAC, SMALL, TESTS, flags, is_running, rounds_logged, small_on, wait_for

import fedrac
from fedrac.backends.local import processes
from fedrac.backends.pool import Crash, Pool
from fedrac.federation.tasks import Describe


def survivors(pids):
    started = [int(path.name) for path in pids.iterdir()]
    assert started
    return list(filter(is_running, started))


def test_a_worker_may_use_multiprocessing():
    def negated(number):
        return -number

    negated.__module__ = "__main__"  # as if the user's script defined it

    def use_multiprocessing(_):
        shared = multiprocessing.Array("d", 1)
        child = multiprocessing.Process(target=shared.__setitem__, args=(0, 2.5))
        child.start()
        child.join()
        with multiprocessing.Pool(1) as pool:
            mapped = pool.map(negated, [-3])
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            mapped += pool.map(negated, [-4])
        carts = gym.make_vec("CartPole-v1", num_envs=2, vectorization_mode="async")
        shape = carts.reset(seed=0)[0].shape
        carts.close()
        return shared[0], mapped, shape

    with Pool(1, lambda: use_multiprocessing) as pool:
        assert [result for *_, result in pool.run([0])] == [(2.5, [3, 4], (2, 4))]


def test_nothing_outlives_a_hang_or_the_runs_end(tmp_path):
    (pids := tmp_path / "pids").mkdir()
    settings = {
        "population.kwargs.pids": str(pids),
        "population.vary.fault.values": ["none", "hangs", "none"],
        "population.clients": 3,
        "population.timeout": 1,
        "federation.rounds": 1,
        "evaluation.every": 0,
    }
    run = fedrac.train(small_on("probes:Launcher", settings), tmp_path / "run", workers=1)
    assert run.metrics[0]["clients"] == [0, 2]
    assert not survivors(pids)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_stopped_command(stop, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    (tmp_path / "run.toml").touch()
    settings = SMALL | {"population.env": "probes:Launcher", "import_path": TESTS}
    settings |= {"population.kwargs.pids": pids, "population.keep_alive": "true"}
    settings |= {"population.kwargs.fault": "deaf"}
    settings |= {"federation.rounds": 100_000, "evaluation.every": 0}
    command = [*FEDRAC, "train", "run.toml", *flags(settings), "--workers=1", "--out=run"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_for(lambda: rounds_logged(tmp_path / "run"))
        finally:
            process.send_signal(stop)
    if stop == signal.SIGKILL:  # such a command cannot wait for them
        wait_for(lambda: not survivors(pids))
    assert not survivors(pids)


def test_a_worker_may_have_workers(tmp_path):
    def describe_on_workers(config, clients):
        with processes(config, clients, workers=1) as backend:
            return backend([Describe(0, 0)])[0].spaces.observation_size

    with Pool(1, lambda: partial(describe_on_workers, small_on("probes:Launcher"))) as pool:
        assert [result for *_, result in pool.run([[{"pids": str(tmp_path)}]])] == [1]
        assert not survivors(tmp_path)


def test_a_crash_ends_what_the_worker_started_before_the_pool_goes_on(tmp_path):
    def crash(pids):
        from probes import Launcher

        env = Launcher(pids, "segfaults")
        env.reset()
        env.step(0)

    with Pool(1, lambda: crash) as pool:
        [(_, _, result)] = pool.run([str(tmp_path)])
        assert isinstance(result, Crash) and "Segmentation fault" in result.cause
        assert not survivors(tmp_path)
