"""A site that the rounds go on without, and the replay of such a run."""

import shutil
import threading

import pytest
from helpers import TESTS, assert_same_arrays, small_on, train_here, wait_for

from fedrac.config.base import with_values
from fedrac.core.errors import BadInput
from fedrac.runs.resolve import resolve
from fedrac.sites.session import SECONDS_TO_RECONNECT
from fedrac.sites.status import read_status
from fedrac.store.checkpoint import load_checkpoint

SETTINGS = {"population.clients": 2, "federation.clients_per_round": 2, "federation.rounds": 8}
SETTINGS |= {"federation.staleness": 6, "federation.exchanges": 2, "evaluation.every": 4}


def join_both(world, gate):
    """Return site 1, which stands still while `gate` exists."""
    shutil.copy(TESTS / "tanks.py", world.folder)
    world.site_here(0, out=world.folder / "policy")
    return world.join(1, "--env=tanks:Gated", f"--kwarg=gate={gate}")


def replay(config, run, folder):
    return train_here(with_values(config, {"federation.schedule_from": str(run.folder)}), folder)


@pytest.mark.parametrize("compression", [1, 8])
def test_a_late_report_counts_and_a_simulation_replays_the_run(world, compression):
    gate = world.folder / "gate"

    def task_of_site_1():
        return read_status(world.run)["sites"][1]["task"]

    def hold_site_1(record):
        if record["round"] == 1:
            gate.touch()
        if record["round"] == 5:
            wait_for(task_of_site_1)
            gate.unlink()
            wait_for(lambda: not task_of_site_1())

    everyone = {"federation.compression": compression}
    config, _ = resolve(small_on("tanks:Tank", SETTINGS | everyone))
    served = world.serve_config(config, hold_site_1)
    slow = join_both(world, gate)
    run = served.result(200)
    slow.ends()
    assert all(line["clients"] == [0] for line in run.metrics[3:5])
    assert run.metrics[3]["eval_left_out"][0]["client"] == 1
    assert run.metrics[5]["clients"] == [0, 1]
    assert run.metrics[5]["schedule"]["arrived"][0]["rounds_late"] >= 2
    assert "eval_left_out" not in run.metrics[-1]
    assert_same_arrays(replay(config, run, world.folder / "replay").folder, run.folder)


def test_a_late_site_that_is_lost_fails_its_task_and_the_replay_knows(world, advance):
    gate = world.folder / "gate"

    def lose_site_1(record):
        if record["round"] == 1:
            gate.touch()
        if record["round"] == 4:
            slow.kill()
            wait_for(lambda: world.status()[1] == "away")
            advance(SECONDS_TO_RECONNECT)

    config, _ = resolve(small_on("tanks:Tank", SETTINGS | {"sites.deadline": 3}))
    served = world.serve_config(config, lose_site_1)
    slow = join_both(world, gate)
    run = served.result(200)
    assert [each["client"] for line in run.metrics for each in line["schedule"]["failed"]] == [1]
    assert_same_arrays(replay(config, run, world.folder / "replay").folder, run.folder)


def test_a_site_that_keeps_up_again_is_slow_no_longer(world):
    gates = [world.folder / f"gate-{site}" for site in range(2)]

    def hold_each_in_turn(record):
        if record["round"] == 1:
            gates[1].touch()
        if record["round"] == 3:
            wait_for(lambda: read_status(world.run)["sites"][1]["task"])
            gates[1].unlink()
            wait_for(lambda: not read_status(world.run)["sites"][1]["task"])
        if record["round"] == 4:
            gates[0].touch()
            threading.Timer(1, gates[0].unlink).start()

    one_exchange = {"federation.exchanges": 1, "federation.rounds": 5, "evaluation.every": 0}
    served = world.serve_config(small_on("tanks:Tank", SETTINGS | one_exchange), hold_each_in_turn)
    shutil.copy(TESTS / "tanks.py", world.folder)
    for site, gate in enumerate(gates):
        world.join(site, "--env=tanks:Gated", f"--kwarg=gate={gate}")
    last = served.result(200).metrics[-1]
    assert last["clients"] == [0, 1]
    assert not load_checkpoint(world.run / "checkpoint.safetensors").lateness.slow


def test_sites_cannot_replay_a_schedule(world):
    config = small_on("tanks:Tank", SETTINGS | {"federation.schedule_from": "run"})
    with pytest.raises(BadInput, match="replays a run in a simulation"):
        world.serve_config(config).result(20)
