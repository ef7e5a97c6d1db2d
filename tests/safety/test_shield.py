"""The bound and the guard hold at every step, and the deployed policy keeps to the bound."""

import csv

import kilns
import numpy as np
import onnxruntime
import pytest
from helpers import TESTS, assert_same_arrays, cli, resume_here, small_on, small_sac, train_here

import fedrac
from fedrac.models.export.onnx import export_onnx
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import RunFolder

CORRECTING = {"population.controller": "kilns:steady", "safety.max_correction": 0.2}
GUARDED = {"population.controller": "kilns:steady", "safety.guard": "kilns:gusty"}


def corrections():
    """How far each step's fuel was from the steady controller's, and whether it was gusty."""
    draught, fuel = np.transpose(kilns.taken)
    return fuel - (3 + 0.5 * draught), draught > 0


@pytest.mark.parametrize(
    ("small", "settings"),
    [
        (small_on, {"ppo.epochs": 10}),
        (small_sac, {"sac.steps": 50, "sac.learning_rate": 0.01, "sac.gamma": 0.5}),
        (small_on, {"network.memory": 4, "ppo.epochs": 10}),
        (small_on, {"population.envs_per_client": 2, "ppo.epochs": 10}),
    ],
)
def test_it_learns_up_to_the_bound_and_no_step_passes_that_or_the_guard(tmp_path, small, settings):
    settings = CORRECTING | GUARDED | settings | {"federation.rounds": 20}
    run = train_here(small("kilns:Kiln", settings), tmp_path)
    added, is_gusty = corrections()
    assert abs(added).max() == pytest.approx(1, abs=1e-5)
    assert abs(added[is_gusty]).max() < 1e-6
    assert run.policy.start().act([-0.5], controller_action=[2.75]) == pytest.approx(3.75, abs=0.15)
    assert run.metrics[-1]["train_guarded"] == pytest.approx(5, abs=1.5)


def test_it_begins_as_the_controller_exactly_though_that_has_memory(tmp_path):
    settings = CORRECTING | {"population.controller": "kilns:Counting", "ppo.learning_rate": 0}
    train_here(small_on("kilns:Kiln", settings | {"evaluation.episodes": 6}), tmp_path)
    best = read_best_evaluation(RunFolder(tmp_path))
    assert best["mean_return"] == pytest.approx(24.5)
    assert best["comparisons"]["controller"]["verdict"] == "ties"
    assert {client["decision"] for client in best["clients"]} == {"keep the controller"}


def test_a_guard_holds_from_a_random_start_for_every_player(tmp_path):
    train_here(small_on("kilns:Kiln", GUARDED), tmp_path)
    added, is_gusty = corrections()
    assert abs(added[is_gusty]).max() < 1e-6 and abs(added[~is_gusty]).max() > 3


def test_a_controller_that_edits_its_observation_cannot_blind_the_guard(tmp_path):
    settings = GUARDED | {"population.controller": "kilns:careless"}
    train_here(small_on("kilns:Kiln", settings), tmp_path)
    added, is_gusty = corrections()
    assert abs(added[is_gusty]).max() < 1e-5


def test_a_guard_takes_choices(tmp_path):
    settings = {"population.controller": "tanks:by_thirds", "safety.guard": lambda: lambda _: True}
    assert train_here(small_on("tanks:Guarded", settings), tmp_path).mean_return == 0


def test_both_hold_inside_a_wrapper_that_repeats_steps(tmp_path):
    settings = (
        CORRECTING | GUARDED | {"population.wrappers": ["kilns:Twice"], "safety.start_noise": 0.3}
    )
    train_here(small_on("kilns:Kiln", settings), tmp_path)
    added, is_gusty = corrections()
    assert abs(added).max() == pytest.approx(1, abs=1e-5) and abs(added[is_gusty]).max() < 1e-6


@pytest.mark.parametrize("small", [small_on, small_sac])
def test_it_resumes_to_the_same_bits(tmp_path, small):
    settings = CORRECTING | GUARDED | {"safety.limits": {"fuel": "controller", "hot": 0}}
    whole = train_here(small("kilns:Kiln", settings | {"federation.rounds": 8}), tmp_path / "whole")
    train_here(small("kilns:Kiln", settings), tmp_path / "parts")
    assert_same_arrays(resume_here(tmp_path / "parts", 8).folder, whole.folder)


def test_logs_give_the_scales_and_no_step_comes_before_round_1(tmp_path):
    with (tmp_path / "log.csv").open("w") as file:
        draughts = np.random.default_rng(0).uniform(-1, 1, 200)
        csv.writer(file).writerows(
            [("draught", "fuel"), *zip(draughts, 3 + draughts / 2, strict=True)]
        )
    logs = {"path": str(tmp_path / "log.csv"), "observation": "draught", "action": "fuel"}
    settings = CORRECTING | {f"logs.{name}": value for name, value in logs.items()}
    run = train_here(small_on("kilns:Kiln", settings | {"federation.rounds": 0}), tmp_path / "run")
    assert not kilns.taken
    assert run.policy.normalise.mean == pytest.approx([0, 3], abs=0.1)
    assert run.policy.act([0.3], controller_action=[7.7]) == np.float32(7.7)
    assert resume_here(run.folder, 3).mean_return > 25


@pytest.fixture
def trained(tmp_path):
    return train_here(small_on("kilns:Kiln", CORRECTING | GUARDED), tmp_path / "run")


def test_the_policy_and_its_onnx_model_take_the_controllers_action(trained, tmp_path):
    policy = trained.policy
    rng = np.random.default_rng(0)
    seen = rng.uniform(-50, 50, (200, 1)).astype(np.float32)
    given = rng.uniform(-2, 12, (200, 1)).astype(np.float32)
    actions = policy.act(seen, controller_action=given)
    assert 0 < abs(actions - given.clip(0, 10)).max() <= 1 + 1e-6
    assert ((actions >= 0) & (actions <= 10)).all()
    export_onnx(policy, tmp_path / "policy.onnx")
    given[0] = np.nan
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    exported, valid = session.run(None, {"observations": seen, "controller_action": given})
    assert exported[1:] == pytest.approx(actions[1:], abs=1e-5)
    assert valid.tolist() == [False] + [True] * 199
    for wrong, words in [(None, "only corrects"), ([np.nan], "NaN"), ([1, 2], "shape")]:
        with pytest.raises(fedrac.BadInput, match=words):
            policy.act([0.0], controller_action=wrong)


def test_a_policy_file_is_scored_as_its_run_was_once_it_is_given_its_guard(trained, tmp_path):
    file = trained.folder / "policy.safetensors"
    settings = {"population.controller": "kilns:steady", "import_path": str(TESTS)}
    with pytest.raises(fedrac.BadInput, match="under the guard kilns:gusty"):
        fedrac.evaluate(file, env="kilns:Kiln", settings=settings)
    alone = fedrac.evaluate(file, env="kilns:Kiln", episodes=1, settings=settings | GUARDED)
    assert alone["mean_return"] == fedrac.evaluate(trained.folder)["clients"][0]["return"]
    said = cli("export", trained.folder, "--c", tmp_path / "kiln.h").stderr
    assert "under the guard kilns:gusty" in said and "keep the controller" in said


def test_another_run_goes_on_from_it_only_with_its_bound_and_a_guard(trained, tmp_path):
    settings = CORRECTING | {"start_from": str(trained.folder), "safety.limits": {"hot": 0}}
    with pytest.raises(fedrac.BadInput, match=r"trained under safety\.guard = 'kilns:gusty'"):
        train_here(small_on("kilns:Kiln", settings), tmp_path / "unguarded")
    settings |= GUARDED
    assert train_here(small_on("kilns:Kiln", settings), tmp_path / "same").mean_return > 30
    with pytest.raises(fedrac.BadInput, match=r"trained with safety\.max_correction = 0\.2"):
        train_here(
            small_on("kilns:Kiln", settings | {"safety.max_correction": 0.4}), tmp_path / "x"
        )


RESCALED = [{"name": "gymnasium.wrappers:RescaleAction", "min_action": -1, "max_action": 1}]


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("kilns:Kiln", {"safety.guard": "kilns:gusty"}, "each need a controller"),
        ("kilns:Kiln", GUARDED | {"safety.guard": "kilns:silent"}, "True or False"),
        ("kilns:Kiln", GUARDED | {"safety.guard": lambda seen: True}, "guard .* cannot be made"),
        ("kilns:Kiln", CORRECTING | {"federation.start": "random"}, "begins as the controller"),
        ("kilns:Kiln", CORRECTING | {"privacy.epsilon": 1}, r"not with privacy\.epsilon"),
        ("kilns:Kiln", CORRECTING | {"population.wrappers": RESCALED}, "wrapper RescaleAction"),
        (
            "tanks:Switch",
            CORRECTING | {"population.controller": "tanks:by_thirds"},
            "Box of floats",
        ),
        ("kilns:Kiln", {"safety.start_noise": 0.1}, "has no effect"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, env, settings, words):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(small_on(env, settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()
