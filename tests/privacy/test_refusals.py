"""What would undo a protection is refused by name."""

import pytest
from helpers import small, train_here

import fedrac
from fedrac.report.verdicts import privacy_in_words
from fedrac.runs.serve import serve

PRIVATE, SECURE = {"privacy.epsilon": 2.0}, {"privacy.secure_aggregation": True}


class OwnMean(fedrac.FedAvg):
    def aggregate(self, weights, updates, memory):
        return updates[0].weights, memory


@pytest.mark.parametrize("protection", [PRIVATE, SECURE])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("federation.aggregator", "median"),
        ("federation.strategy", "scaffold"),
        ("federation.selection", "lowest-returns"),
        ("federation.statistics", "per-client"),
        ("federation.mode", "pooled"),
        ("diagnostics.every", 1),
    ],
)
def test_both_refuse(protection, key, value):
    with pytest.raises(fedrac.BadInput, match=f"does not work with {key} = "):
        small(protection | {key: value})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (PRIVATE | SECURE, "do not combine"),
        (PRIVATE | {"federation.start": "controller"}, "does not work with federation.start"),
        (PRIVATE | {"evaluation.patience": 2}, "evaluation.patience"),
        (
            PRIVATE
            | {"population.context": ["shift"], "population.vary.shift": {"values": [1, 2]}},
            "context_ranges.shift",
        ),
        ({"privacy.clip": 0.5}, "does nothing without epsilon"),
        (SECURE | {"population.holdout": 0.2}, "population.holdout"),
        (SECURE | {"federation.clients_per_round": 2}, "3 or more in a round"),
        (SECURE | {"federation.strategy": OwnMean}, "its own aggregate"),
    ],
)
def test_a_refused_run_leaves_nothing(settings, words, tmp_path):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(small(settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_presets_selection_gives_way_and_false_turns_the_noise_off():
    assert small(SECURE, "fleet").federation.selection == "uniform"
    assert fedrac.Config(preset="fleet", privacy={"epsilon": 1}).federation.selection == "uniform"
    off = small({"privacy.epsilon": False, "privacy.clip": 0.3}, "mountain-cars-private")
    assert off.privacy == fedrac.Config().privacy


@pytest.mark.parametrize(
    ("protection", "entries", "words"),
    [
        (SECURE, [{}, {"privacy": ""}], "1 of the 2 rounds ran without it"),
        (PRIVATE, [{}, {"privacy": ""}], "2 of the 2 rounds ran without it"),
        (PRIVATE, [], "May spend ε = 2,"),
        (PRIVATE, [{"privacy": "", "epsilon": 1.2341}], "Spent ε = 1.235 of 2,"),
    ],
)
def test_no_protection_is_claimed_for_rounds_that_had_none(protection, entries, words):
    records = [{"clients": []} | each for each in entries]
    assert words in privacy_in_words(small(protection), records)[0]


def test_serve_refuses_too_many_sites_before_it_invites_any(tmp_path):
    config = small({"privacy.secure_aggregation": True, "population.clients": 256})
    with pytest.raises(fedrac.BadInput, match="3 to 255"):
        serve(config, tmp_path / "run", progress=False)
    assert not (tmp_path / "run/invites").exists()
