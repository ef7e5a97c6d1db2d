"""A user's own network and learner on a cluster, through a kill of the coordinator."""

import pytest
from helpers import assert_same_arrays, cli, small_sac, train_here
from seams import TOYS, toy, toy_arguments

import fedrac


@pytest.mark.parametrize("name", TOYS)
def test_they_give_what_one_process_gives(name, cluster, tmp_path, monkeypatch):
    there = tmp_path / "there"
    with monkeypatch.context() as patch:
        patch.setenv("DIES_IN", "4")
        arguments = toy_arguments(name, tmp_path)
        killed = cli("train", *arguments, "--out", there, "--scheduler", cluster.address)
    assert killed.returncode == -9, killed.stderr
    fedrac.resume(there, scheduler=cluster.client, progress=False)
    assert_same_arrays(there, train_here(toy(name), tmp_path / "here").folder)


def test_sac_gives_what_one_process_gives(cluster, tmp_path):
    config = small_sac("hidden:Drift")
    there = fedrac.train(config, tmp_path / "there", scheduler=cluster.client, progress=False)
    assert_same_arrays(there.folder, train_here(config, tmp_path / "here").folder)
