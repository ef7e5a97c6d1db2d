"""The examples in docs/extending.md, run as they are printed, on a small fleet."""

import re
import shlex

import numpy as np
import pytest
from helpers import TESTS, arrays, small, train_here

from fedrac.config.sources import parse_assignments

PAGE = (TESTS.parent / "docs/extending.md").read_text(encoding="utf-8")
EXAMPLE = r"(?s)```python\n(# (\w+)\.py\n.*?)```\n\n```sh\n(.*?)```"
EXAMPLES = {name: (code, command) for code, name, command in re.findall(EXAMPLE, PAGE)}


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, changes=None):
        code, command = EXAMPLES[name]
        assert len(code.splitlines()) < 40
        (tmp_path / f"{name}.py").write_text(code)
        _, _, preset, *words = shlex.split(command.replace("\\\n", ""))
        settings = parse_assignments(
            value if flag == "--set" else f"federation.{flag[2:]}={value}"
            for flag, value in zip(words[::2], words[1::2], strict=True)
        )
        config = small(settings | {"federation.rounds": 3} | (changes or {}), preset)
        return train_here(config, tmp_path / str(len(list(tmp_path.iterdir()))))

    monkeypatch.chdir(tmp_path)
    return run


def test_every_example_is_tested_here():
    on_seams = ["choice", "own_critic", "two_penalties", "liar", "signs"]
    assert list(EXAMPLES) == [*on_seams, "elman", "residual", "reinforce"]


def test_power_of_choice_tries_all_and_then_takes_the_worst(example):
    fleet = {"population.vary.shift": {"values": [0, 3, 0, -2]}, "ppo.steps": 1024}
    metrics = example("choice", fleet | {"federation.clients_per_round": 2}).metrics
    assert [line["strategy/untried"] for line in metrics] == [1, 0.5, 0]
    assert metrics[2]["clients"] == [1, 3]


def test_a_critic_that_is_never_averaged(example):
    one, three = (arrays(example("own_critic", {"federation.rounds": n}).folder) for n in (1, 3))
    assert np.array_equal(one["critic"], three["critic"]) and (one["actor"] != three["actor"]).any()
    assert len({three[f"own_weights/{client}/critic"].tobytes() for client in range(4)}) == 4


def test_a_codec_of_signs_sends_a_bit_for_each_weight(example):
    signs, plain = (example("signs", own) for own in ({}, {"federation.codec": None}))
    weights = sum(arrays(signs.folder)[network].size for network in ("actor", "critic"))
    saved = plain.metrics[0]["bytes_up"] - signs.metrics[0]["bytes_up"]
    assert saved == pytest.approx(3 * (weights * 31 / 8 - 2 * 4), abs=6)  # three clients


def test_a_second_penalty_holds_the_policy_closer(example):
    held, free = (
        example("two_penalties", {"federation.options.weight": weight, "federation.rounds": 1})
        for weight in (20, 0)
    )
    assert 0 < held.metrics[0]["loss/reverse_kl"] < free.metrics[0]["loss/reverse_kl"]


def test_a_liar_moves_the_mean_and_hardly_the_median(example):
    def actor(aggregator, liars):
        changes = {"federation.aggregator": aggregator, "federation.options.liars": liars}
        changes |= {"federation.clients_per_round": 4, "federation.rounds": 1}
        run = example("liar", changes)
        assert run.metrics[0]["transform/lied"] == liars / 4
        return arrays(run.folder)["actor"]

    mean, median = (np.linalg.norm(actor(a, 1) - actor(a, 0)) for a in ("mean", "median"))
    assert mean > 3 * median


def test_the_recurrent_network_acts_on_what_it_saw_before(example):
    policy = example("elman", {"ppo.actor_gain": 1}).policy
    one, other = policy.start(), policy.start()
    one.act([-1.0, 0.0])
    other.act([0.5, 0.0])
    assert one.act([-0.5, 0.0]) != other.act([-0.5, 0.0])


def test_reinforce_remembers_its_baseline(example):
    metrics = example("reinforce", {"federation.clients_per_round": 4}).metrics
    assert metrics[0]["baseline"] == 0 and metrics[1]["baseline"] < 0


def test_a_flax_module(example):
    metrics = example("residual").metrics
    assert all(line["kl"] > 0 and not line["left_out"] for line in metrics)
