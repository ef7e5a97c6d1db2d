"""A user's own network and learner at real sites, through a kill of the coordinator and a site."""

import json
import shutil

import pytest
from helpers import TESTS, assert_same_arrays, small_on, small_sac, train_here
from hidden import Spot
from recorded import COLUMNS, write_log
from safetensors.numpy import load_file
from seams import TOYS, toy, toy_arguments
from tanks import Tank, offset

import fedrac

NO_STAND_INS = {"federation.clients_per_round": 3, "federation.quorum": 1.0}


@pytest.mark.parametrize("name", TOYS)
def test_they_give_what_a_simulation_gives(name, world):
    env, key, code = TOYS[name]
    own = {"population.env": env, key: code}
    arguments = toy_arguments(name, world.folder, NO_STAND_INS)
    coordinator = world.fedrac("serve", *arguments, "--out=run", DIES_IN="4")
    coordinator.says("Listening")
    out = world.folder / "0.safetensors"
    join = "join", world.invitation(0), f"--env={env}", f"--{name}={code}", f"--out={out}"
    first = world.fedrac(*join, PYTHONPATH=str(TESTS))
    others = [world.site_here(site, own, world.folder / f"{site}.safetensors") for site in (1, 2)]
    assert coordinator.wait(200) == -9, coordinator.said
    first.kill()
    first.wait()
    again = world.site_here(0, own, out)
    fedrac.resume(world.run, progress=False)
    for site in (again, *others):
        assert site.result(200).read_bytes() == (world.run / "policy.safetensors").read_bytes()
    assert_same_arrays(
        world.run, train_here(toy(name, NO_STAND_INS), world.folder / "local").folder
    )
    assert not (world.run / "client-states").exists()
    assert (world.folder / "0-site-0/client-states").exists() == (name == "learner")


def test_a_site_needs_the_runs_learner_and_goes_on_if_it_loses_its_state(world, caplog):
    def after_round(line):
        if line["round"] == 2:
            shutil.rmtree(world.folder / "own-site-0/client-states")

    one = {"population.clients": 1, "federation.clients_per_round": 1, "federation.rounds": 4}
    run = world.serve_config(toy("learner", one), after_round)
    out = world.folder / "own.safetensors"
    with pytest.raises(fedrac.BadInput, match="add: --learner module:Name"):
        world.site_here(0, out=out).result(200)
    own = {"federation.learner": "toy_learner:Replaying"}
    with pytest.raises(fedrac.BadInput, match="leave --network out"):
        world.site_here(0, own | {"network.module": "toy_network:Elman"}, out).result(200)
    world.site_here(0, own, out).result(200)
    assert [line["remembered"] for line in run.result(200).metrics] == [128, 256, 128, 256]
    assert "begins with an empty one" in caplog.text


def test_sac_finishes_each_episode_at_a_machine_and_keeps_its_buffer_there(world):
    one = {"population.clients": 1, "federation.clients_per_round": 1}
    run = world.serve_config(small_sac("tanks:Tank", one))
    own = {"population.env": "tanks:Tank", "site.max_noise": 0.01}
    world.site_here(0, own, world.folder / "own.safetensors").result(200)
    metrics = run.result(200).metrics
    assert [line["buffer_steps"] for line in metrics] == [20, 40, 60]
    assert not (world.run / "client-states").exists()
    kept = load_file(world.folder / "own-site-0/client-states/0-odd.safetensors")
    assert kept["buffer/actions"][:20].std() < 0.03


def test_memory_and_images_give_what_a_simulation_gives(world):
    one = {"population.clients": 1, "federation.clients_per_round": 1, "network.memory": 8}
    config = small_on("hidden:Spot", one | {"evaluation.references": []})
    run = world.serve_config(config)
    own = {"population.env": "hidden:Spot"}
    taken = world.site_here(0, own, world.folder / "own.safetensors").result(200)
    assert_same_arrays(run.result(200).folder, train_here(config, world.folder / "local").folder)
    assert fedrac.load_policy(taken).start().act(Spot().reset(seed=0)[0]) in (0, 1)


@pytest.mark.parametrize("rounds", [0, 3])
def test_a_site_starts_from_its_own_log_and_takes_turns_with_its_controller(world, rounds):
    one = {"population.clients": 1, "federation.clients_per_round": 1, "federation.rounds": rounds}
    told = COLUMNS | {"logs.reward": "nowhere:to_be_found", "evaluation.episodes": 3}
    run = world.serve_config(small_sac("tanks:Tank", one | told))
    own = {"population.env": "tanks:Tank" if rounds else "recorded:Untouchable"}
    own |= {"logs.path": write_log(world.folder / "log.csv", Tank(), offset())["logs.path"]}
    own |= {"logs.reward": "recorded:pay", "population.controller": "tanks:offset"}
    taken = world.site_here(0, own, world.folder / "own.safetensors").result(200)
    assert fedrac.load_policy(taken).act([0.5]) == pytest.approx([7], abs=0.05)
    assert len(run.result(200).metrics) == rounds
    if rounds:
        confirmed = json.loads((world.run / "best.json").read_text())["confirmed"]
        assert confirmed["references"] == {"controller": pytest.approx(-10)}
        assert confirmed["comparisons"]["controller"]["paired"]
