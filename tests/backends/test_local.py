import os
import signal
import subprocess
import sys
import time

import jax
import pytest
from helpers import (
    FEDRAC,
    SMALL,
    TESTS,
    assert_same_arrays,
    children_of,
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
from fedrac.backends.pool import count_workers


def test_the_number_of_workers_changes_nothing(tmp_path):
    """At the paper's sizes, where a second thread would change the rounding."""
    config = fedrac.Config(
        preset="hoppers",
        population={"clients": 3},
        federation={"rounds": 2, "strategy": "scaffold", "order": "two-stage"},
        ppo={"steps": 512, "epochs": 2},
    )
    fedrac.train(config, tmp_path / "two", workers=2)
    train_here(config, tmp_path / "here")
    assert_same_arrays(tmp_path / "two", tmp_path / "here")


def test_living_environments_stay_with_their_worker(tmp_path):
    settings = {
        "population.keep_alive": True,
        "population.kwargs.length": 300,
        "federation.rounds": 8,
    }
    config = small_on("probes:Counter", settings)
    fedrac.train(config, tmp_path / "two", workers=2)
    assert_same_arrays(tmp_path / "two", train_here(config, tmp_path / "here").folder)


def test_a_dead_worker_is_replaced_and_its_task_run_again(tmp_path):
    flag = tmp_path / "died"
    config = small_on("probes:Faulty", {"population.kwargs": {"fault": "dies once", "flag": flag}})
    fedrac.train(config, tmp_path / "hurt", workers=1)
    assert flag.exists()
    assert_same_arrays(tmp_path / "hurt", train_here(config, tmp_path / "whole").folder)


@pytest.mark.parametrize(
    ("fault", "cause"), [("hangs", "hung"), ("segfaults", "Segmentation fault")]
)
def test_an_environment_that_takes_its_process_down_is_named(fault, cause, tmp_path, caplog):
    settings = {
        "population.vary.fault.values": ["none", "none", fault],
        "population.clients": 3,
        "population.timeout": 1,
        "federation.rounds": 1,
        "evaluation.every": 0,
    }
    [record] = fedrac.train(small_on("probes:Faulty", settings), tmp_path, workers=1).metrics
    assert record["clients"] == [0, 1]
    assert cause in record["left_out"][0]["cause"]
    assert f"Client 2 (fault={fault})" in caplog.text
    assert "probes.py" in caplog.text


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_command_leaves_no_worker_and_resumes_to_the_same_bits(stop, code, tmp_path):
    settings = SMALL | {"federation.strategy": "scaffold", "federation.rounds": 100_000}
    command = [*FEDRAC, "train", "mountain-cars", *flags(settings), "--workers=2", "--out=stopped"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: rounds_logged(tmp_path / "stopped") > 20)
            children = children_of(process.pid)
            for pid in [process.pid, *children] if stop == signal.SIGINT else [process.pid]:
                os.kill(pid, stop)  # a terminal sends Ctrl-C to them all
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == code
    assert "Traceback" not in errors
    assert len(children) >= 2
    wait_for(lambda: not any(map(is_running, children)))

    total = rounds_logged(tmp_path / "stopped") + 3
    run = resume_here(tmp_path / "stopped", total)
    assert [record["round"] for record in run.metrics] == list(range(1, total + 1))
    train_here(small(settings | {"federation.rounds": total}), tmp_path / "whole")
    assert_same_arrays(run.folder, tmp_path / "whole")


def test_a_pause_is_not_a_hang(tmp_path):
    settings = {"population.env": "probes:Faulty", "import_path": TESTS, "population.timeout": 2}
    settings |= {
        "population.kwargs.fault": "dawdles",
        "federation.rounds": 2,
        "federation.quorum": 1,
    }
    (tmp_path / "run.toml").touch()
    command = [*FEDRAC, "train", "run.toml", *flags(SMALL | settings), "--workers=1", "--out=run"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        wait_for(lambda: rounds_logged(tmp_path / "run"))
        family = [process.pid, *children_of(process.pid)]
        for sign, seconds in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0)):
            for pid in family:
                os.kill(pid, sign)
            time.sleep(seconds)
    assert process.returncode == 0


def test_a_script_needs_no_guard_and_may_define_its_environment(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys, gymnasium, fedrac

class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

gymnasium.register("Doubled-v0", lambda g: Doubled(gymnasium.make("Pendulum-v1", g=g)))
make = lambda g: gymnasium.make("Doubled-v0", g=g)
config = fedrac.Config(population={{"env": make, "vary": {{"g": {{"uniform": (6, 14)}}}}}})
show = lambda record: print(record["round"])
run = fedrac.train(config, "run", settings={SMALL}, rounds=2, workers=1, callback=show)
try:
    fedrac.resume("run", rounds=3, workers=1)
except fedrac.BadInput as error:
    print("env=" in str(error))
fedrac.resume("run", rounds=3, env="Doubled-v0", workers=1, callback=show)
print("jax" in sys.modules)
""")
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed.split() == ["1", "2", "True", "3", "False"]


def test_workers_follow_the_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert count_workers(None, useful=6) == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert count_workers(4, useful=3) == 3


def test_later_rounds_and_other_clients_compile_nothing(tmp_path, caplog):
    compiles = []
    settings = {"federation.strategy": "scaffold", "ppo.steps": 96, "evaluation.every": 1}
    with jax.log_compiles():
        train_here(
            small(settings), tmp_path, lambda _: compiles.append(caplog.text.count("Compiling"))
        )
    assert 0 < compiles[0] == compiles[-1]
