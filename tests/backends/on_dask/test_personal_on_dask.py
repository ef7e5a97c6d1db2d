"""Personalising on a cluster, with a wrapped environment that has action masks."""

from helpers import assert_same_arrays, small_on, train_here

import fedrac


def test_it_gives_what_one_process_gives(cluster, tmp_path, no_workers):
    wrappers = [{"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 2}]
    run = train_here(small_on("doors:Doors", {"population.wrappers": wrappers}), tmp_path / "run")
    there = fedrac.personalise(run.folder, tmp_path / "a", rounds=2, scheduler=cluster.client)
    assert there == fedrac.personalise(run.folder, tmp_path / "b", rounds=2, workers=1)
    assert_same_arrays(tmp_path / "a/fine-tuning", tmp_path / "b/fine-tuning")
    assert fedrac.load_policy(tmp_path / "a/clients/0").wrappers == wrappers
