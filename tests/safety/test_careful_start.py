"""A start from the controller finds its noise without doing harm."""

import kilns
import numpy as np
import pytest
from helpers import assert_same_arrays, small_on, small_sac, train_here

import fedrac
from fedrac.cli.scores import start_lines
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions
from fedrac.imitation.client import scales_of
from fedrac.imitation.exploration import searched
from fedrac.imitation.trials import goes_worse
from fedrac.rollouts.trajectory import Episode
from fedrac.store.folder import RunFolder

PUMP = {"kind": "Box", "shape": [1], "low": [0.0], "high": [100.0], "dtype": "float32"}
SPACES = Spaces({"kind": "Box", "shape": [1]}, PUMP)
DRIP = {"population.controller": "kilns:drip_rule", "federation.start": "controller"}


def imitation_of(run):
    folder = RunFolder(run.folder)
    return folder.read_imitation(folder.read_config())


@pytest.mark.parametrize("small", [small_on, small_sac])
def test_a_pump_rated_far_above_its_dose_never_trips(tmp_path, small):
    run = train_here(small("kilns:Drip", DRIP | {"evaluation.episodes": 6}), tmp_path)
    comparison = RunFolder(tmp_path).read_evaluation()["comparisons"]
    assert kilns.Drip.trips == 0
    assert list(comparison) == ["controller"] and comparison["controller"]["difference"] > -0.1
    # A steady dose of 0.05 has a scale of a fifth of that, and the noise is half of the scale.
    assert imitation_of(run).exploration == pytest.approx(0.005 / 250, rel=0.1)


def test_the_noise_is_the_same_without_replay(tmp_path):
    found = []
    for seed in range(2):
        for replays in (True, False):
            settings = {"seed": seed, "population.kwargs": {"replays": replays}, "ppo.steps": 512}
            settings |= {
                "federation.rounds": 1,
                "evaluation.every": 0,
                "safety.max_correction": 2e-5,
            }
            run = train_here(small_on("kilns:Drip", DRIP | settings), tmp_path / f"{seed}{replays}")
            found.append(imitation_of(run).exploration)
    assert found == [1e-5] * 4


def test_the_noise_suits_the_steps_that_the_guard_leaves_to_the_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(kilns, "taken", [])
    settings = {"population.controller": "kilns:idle_in_gusts", "safety.guard": "kilns:not_calm"}
    settings |= {"federation.start": "controller", "safety.max_correction": 0.1}
    train_here(small_on("kilns:Kiln", settings | {"federation.rounds": 1}), tmp_path)
    draught, fuel = np.transpose(kilns.taken)
    pushes = fuel[draught <= -0.9] - 5
    assert fuel[draught > -0.9] == pytest.approx(0.01)
    # The first level is 0.06 of fuel. By the idling it would be 0.0003.
    assert pushes[pushes != 0][:10].std() > 0.01


def test_a_wide_bound_is_not_taken_for_a_safe_noise(tmp_path):
    settings = {"safety.max_correction": 0.5, "federation.rounds": 1, "ppo.steps": 512}
    run = train_here(small_on("kilns:Drip", DRIP | settings), tmp_path)
    imitation = imitation_of(run)
    assert kilns.Drip.trips == 0
    assert imitation.too_much == pytest.approx(2 * imitation.exploration, rel=0.06)
    folder = RunFolder(tmp_path)
    assert "episodes went worse" in " ".join(start_lines(folder, folder.read_config()))


def test_it_can_be_set_by_hand(tmp_path):
    settings = {"safety.start_noise": 3e-6, "federation.rounds": 1}
    run = train_here(small_on("kilns:Drip", DRIP | settings), tmp_path)
    assert np.exp(run.policy.log_std) == pytest.approx(3e-6, rel=0.01)


def test_under_masks_it_ends_as_it_does_without(tmp_path):
    settings = DRIP | {"federation.rounds": 1, "evaluation.episodes": 6}
    plain = train_here(small_on("kilns:Drip", settings), tmp_path / "plain")
    settings |= {"privacy.secure_aggregation": True}
    masked = train_here(small_on("kilns:Drip", settings), tmp_path / "masked")
    assert imitation_of(masked).exploration == imitation_of(plain).exploration
    assert imitation_of(masked).error < 0.01
    assert masked.mean_return == pytest.approx(plain.mean_return, abs=0.1)
    again = train_here(small_on("kilns:Drip", settings), tmp_path / "again")
    assert_same_arrays(again.folder, masked.folder)


@pytest.mark.parametrize("small", [small_on, small_sac])
def test_a_flawless_controller_stays_flawless(tmp_path, small):
    settings = {"population.controller": "kilns:balancer", "federation.start": "controller"}
    settings |= {"population.kwargs": {"max_episode_steps": 60}, "federation.rounds": 12}
    run = train_here(small("InvertedPendulum-v5", settings), tmp_path)
    assert {record["train_return"] for record in run.metrics} <= {60, None}
    last = fedrac.load_policy(tmp_path, last=True)
    assert last.act([0, 0.01, 0, 0]) == run.policy.act([0, 0.01, 0, 0])


@pytest.mark.parametrize(
    ("doses", "scale"),
    [
        ([1.0] * 97 + [90.0] * 3, 0.2),  # a rare large dose does not count
        (np.linspace(40, 60, 101), 10),  # a fifth of the way to a bound
        (np.linspace(0, 100, 101), 80 / 2.56),
        ([0.0] * 99 + [100.0], 9.95),  # only its deviation is left to go by
        ([0.0] * 100, 20),
    ],
)
def test_the_scale_is_what_the_controller_usually_does(doses, scale):
    actions = BoxActions(PUMP)
    raw_actions = actions.encode(np.array(doses)[:, None])
    assert 50 * scales_of(actions, raw_actions) == pytest.approx([scale], rel=0.01)


def test_a_regulator_that_settles_is_scaled_by_its_swings():
    actions = BoxActions(PUMP | {"low": [-1.0], "high": [1.0]})
    steps = np.arange(1000)[:, None]
    ringing = 0.02 * 0.9**steps * np.cos(steps)
    assert scales_of(actions, ringing) == pytest.approx([0.01])


@pytest.mark.parametrize("seed", range(20))
def test_it_begins_low_stops_at_a_failure_and_keeps_no_level_that_failed(seed):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-5, 0, 1)
    bearable = scale * 10 ** rng.uniform(-3.5, 0.5)
    tried = []

    def passes(noise):
        tried.append(noise[0])
        return noise[0] <= bearable[0]

    noise, too_much = searched(fedrac.Config(), SPACES, scale, passes)
    assert tried[0] <= scale / 8
    assert noise[0] == max(level for level in tried if level <= bearable)
    assert noise[0] <= min(scale / 2, 0.2)
    failed = [level for level in tried if level > bearable]
    assert failed == sorted(failed, reverse=True)  # none was tried above one that had failed
    assert (too_much is None) == (not failed)


def test_a_plant_that_bears_no_noise_is_refused():
    with pytest.raises(fedrac.RunFailed, match=r"safety\.start_noise"):
        searched(fedrac.Config(), SPACES, np.ones(1), lambda noise: False)


@pytest.mark.parametrize(
    ("episode", "limits", "is_worse"),
    [
        (Episode(-12, {"hot": 0}, 50), {}, False),
        (Episode(-14.5, {"hot": 0}, 50), {}, True),
        (Episode(-1, {"hot": 0}, 5, terminated=True), {}, True),
        (Episode(-10, {"hot": 1}, 50), {}, False),
        (Episode(-10, {"hot": 1}, 50), {"hot": "controller"}, True),
        (Episode(-10, {"hot": 1}, 50), {"hot": 0.01}, True),
        (Episode(-10, {"hot": 1}, 50), {"hot": 2}, False),
    ],
)
def test_what_goes_worse_than_the_controllers_episodes(episode, limits, is_worse):
    usual = [Episode(total, {"hot": 0}, 50) for total in np.linspace(-11, -9, 10)]
    assert goes_worse(fedrac.Config(safety={"limits": limits}), episode, usual) == is_worse
