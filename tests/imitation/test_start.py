from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import pytest
import tanks
from helpers import arrays, assert_same_arrays, resume_here, small_on, train_here

import fedrac
from fedrac.backends.local import inline, make_host
from fedrac.cli.scores import start_lines
from fedrac.imitation import coordinator, learner
from fedrac.report.run_page import write_run_report
from fedrac.runs.resolve import resolve
from fedrac.runs.train import carry_on, start
from fedrac.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_workers")

LEVELS = np.linspace(-0.8, 0.8, 7, dtype=np.float32)[:, None]
UNLIKE = {"population.vary": {"gain": {"evenly_spaced": [1.0, 3.0]}}}


@pytest.fixture(autouse=True)
def short_imitation(monkeypatch):
    monkeypatch.setattr(learner, "EXCHANGES", 200)


def config(controller, settings=None, env="Tank"):
    own = {"population.controller": f"tanks:{controller}", "federation.start": "controller"}
    return small_on(f"tanks:{env}", own | {"federation.rounds": 1} | (settings or {}))


def imitation_of(run):
    folder = RunFolder(run.folder)
    return folder.read_imitation(folder.read_config())


def test_the_policy_acts_as_each_clients_controller_and_no_step_is_wild(tmp_path, caplog):
    log = tmp_path / "errors"
    settings = UNLIKE | {"population.context": ["gain"], "population.kwargs": {"log": str(log)}}
    settings |= {"evaluation.references": ["controller"], "ppo.actor_hidden": [32]}
    run = train_here(config("offset", settings), tmp_path / "run")
    for gain in (1.0, 2.0, 3.0):
        assert run.policy.given(gain=gain).act(LEVELS) == pytest.approx(6 + gain * LEVELS, abs=0.2)
    # Noise of 0.06 is 0.3 on this valve. Now and then, it makes an episode lose a quarter more.
    assert imitation_of(run).exploration == pytest.approx(0.03, abs=0.005)
    assert np.exp(run.policy.log_std) == pytest.approx(0.03, abs=0.005)
    assert run.metrics[0]["train_return"] == pytest.approx(-10.2, abs=0.7)
    assert "poor" not in caplog.text
    assert "The imitation explains" in write_run_report(run.folder).read_text()


def test_the_critic_is_fitted_before_the_first_round(tmp_path):
    settings = UNLIKE | {"population.context": ["gain"], "ppo.gamma": 0.0}
    run = train_here(config("idle", settings), tmp_path)  # which loses (5 + gain × level)² a step
    assert run.metrics[0]["explained_variance"] > 0.6


@pytest.mark.parametrize("order", ["actor-first", "critic-first"])
def test_ppo_then_beats_it_whatever_the_units(tmp_path, order):
    settings = {"federation.rounds": 30, "federation.order": order, "federation.exchanges": 2}
    run = train_here(config("in_thousands", settings | {"ppo.epochs": 10}, "Boiler"), tmp_path)
    rule = -tanks.STEPS * 100**2
    assert run.mean_return > rule / 2
    assert min(record["train_return"] for record in run.metrics) > 1.6 * rule


@pytest.mark.parametrize("env", ["Switch", "Guarded"])
def test_choices_are_imitated_and_never_illegal(tmp_path, env):
    run = train_here(config("by_thirds", env=env, settings={"ppo.actor_hidden": [32]}), tmp_path)
    assert [run.policy.act([x], mask=[1, 1, 1]) for x in (-0.7, 0.0, 0.7)] == [1, 2, 3]
    assert not run.metrics[0]["left_out"] and imitation_of(run).error < 0.1


def test_a_controller_with_memory_is_said_to_be_imitated_poorly(tmp_path, caplog):
    run = train_here(config("Drifting", {"population.kwargs": {"gain": 0.5}}), tmp_path)
    folder = RunFolder(run.folder)
    said = "\n".join(start_lines(folder, folder.read_config()))
    for text in (caplog.text, said, write_run_report(run.folder).read_text()):
        assert "The imitation is poor" in text
    # Of the variance, the unseen drift has 0.3² × 99 / 12, and the level 0.5² / 3.
    assert imitation_of(run).error == pytest.approx(0.9, abs=0.25)


def test_it_resumes_to_the_same_bits_and_any_host_can_take_over(tmp_path):
    settings = UNLIKE | {"federation.rounds": 3, "evaluation.references": []}
    whole = train_here(config("offset", settings), tmp_path / "whole")
    first = train_here(config("offset", settings | {"federation.rounds": 1}), tmp_path / "parts")
    scales = arrays(first.folder)["statistics/observations/mean"]
    assert_same_arrays(resume_here(first.folder, 3).folder, whole.folder)
    assert arrays(whole.folder)["statistics/observations/mean"] == scales

    @contextmanager
    def forgetful(config, clients):
        hosts = [make_host(config, clients)]

        def run(tasks):
            if tasks[0].exchange.number in (0, 70):
                hosts.append(make_host(config, clients))
            return list(map(hosts[-1], tasks))

        yield run

    start(config("offset", settings), tmp_path / "forgetful", forgetful)
    assert_same_arrays(tmp_path / "forgetful", whole.folder)


def test_a_start_that_is_stopped_goes_on_where_it_was(tmp_path, monkeypatch):
    asked = []

    @contextmanager
    def stopped_once(config, clients):
        def run(tasks):
            asked.append((tasks[0].kind, tasks[0].player, tasks[0].exchange.number))
            if asked.count(("imitate", "controller", 150)) == 1 and asked[-1][2] == 150:
                raise KeyboardInterrupt
            return backend(tasks)

        with inline(config, clients) as backend:
            yield run

    monkeypatch.setattr(coordinator, "SECONDS_BETWEEN_SAVES", 0)
    settings = UNLIKE | {"evaluation.every": 0}
    with pytest.raises(KeyboardInterrupt):
        start(config("offset", settings), tmp_path / "stopped", stopped_once)
    before = len(asked)
    carry_on(tmp_path / "stopped", {}, stopped_once)
    assert asked[before] == ("imitate", "controller", 150)
    assert ("demonstrate", "controller", 0) not in asked[before:]
    whole = train_here(config("offset", settings), tmp_path / "whole")
    assert_same_arrays(tmp_path / "stopped", whole.folder)
    assert imitation_of(whole) == imitation_of(fedrac.Run(tmp_path / "stopped"))
    assert whole.metrics[0]["env_steps"] == fedrac.Run(tmp_path / "stopped").metrics[0]["env_steps"]
    assert not (tmp_path / "stopped/start.safetensors").exists()


def test_only_changes_moments_and_means_leave_a_client(tmp_path):
    reports = []

    @contextmanager
    def listening(config, clients):
        with inline(config, clients) as backend:
            yield lambda tasks: reports.extend(heard := backend(tasks)) or heard

    start(config("offset", {"evaluation.every": 0}), tmp_path, listening)
    early = [report for report in reports if report.kind in ("demonstrate", "trial", "imitate")]
    used = {
        field.name for report in early for field in fields(report) if getattr(report, field.name)
    }
    moments = {"statistics", "actions", "log_scales"}
    assert used - {"trial_steps"} == {"kind", "client", "steps", "changes", "metrics", *moments}
    assert "calibrate" not in {report.kind for report in reports}  # which an untrained policy does


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.order": "two-stage"},
        {"federation.mode": "alone"},
        {"federation.mode": "pooled"},
        {"federation.strategy": "scaffold", "ppo.optimizer": "sgd", "ppo.learning_rate": 0.01},
        {"preset": "fleet", "federation.exchanges": 4},
        {"population.keep_alive": True, "federation.aggregator": "median"},
    ],
)
def test_no_learner_leaps_away_from_it(tmp_path, settings):
    run = train_here(config("offset", settings | {"federation.rounds": 3}), tmp_path)
    assert -11 < run.worst_return < -5


def test_a_plant_that_noise_breaks_gets_less_of_it(tmp_path):
    settings = {"population.kwargs": {"gain": 2.7}, "evaluation.references": []}
    run = train_here(config("offset", settings, "Fragile"), tmp_path)  # 0.3 from bursting
    assert imitation_of(run).exploration * 5 < 0.3 < imitation_of(run).too_much * 5


def test_its_defaults_give_way_to_the_users_and_to_a_presets():
    def resolved(**settings):
        population = {"env": "tanks:Tank", "controller": "tanks:idle"}
        given = fedrac.Config(population=population, federation={"start": "controller"}, **settings)
        return resolve(fedrac.config.load_config(given))[0]

    assert (resolved().ppo.gae_lambda, resolved().federation.exchanges) == (0.8, 8)
    assert resolved(ppo={"gae_lambda": 0.95}).ppo.gae_lambda == 0.95
    assert resolved(preset="fleet").federation.exchanges == 32


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"population.controller": ""}, "there is none"),
        ({"population.controller": lambda: lambda level: 1 / 0}, "fails on every client tried"),
        ({"federation.statistics": "per-client"}, "statistics are shared"),
        ({"analysis.learner": "analysed"}, "federation.start is for PPO"),
    ],
)
def test_a_start_that_cannot_work_is_refused(tmp_path, settings, words):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(config("idle", settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_flawless_controller_is_not_said_to_be_imitated_poorly(tmp_path):
    assert not imitation_of(train_here(config("exact"), tmp_path)).is_poor


@pytest.mark.parametrize("twins", [True, False])
def test_twins_find_a_gain_that_luck_hides(tmp_path, twins):
    settings = {"ppo.twins": twins, "federation.exchanges": 2, "ppo.epochs": 10}
    run = train_here(config("idle", settings | {"federation.rounds": 30}, "Store"), tmp_path)
    stored = run.policy.act([[0.0, weather] for weather in (-1.0, 0.0, 1.0)])
    assert (stored.min() > 0.4) == twins, stored


@pytest.mark.parametrize("start", ["controller", "random"])
def test_fine_tuning_goes_on_with_its_short_steps(start, tmp_path):
    first = train_here(config("offset"), tmp_path / "first").folder
    further = {"start_from": str(first), "population.controller": "", "federation.start": start}
    assert (
        -11 < train_here(config("offset", further), tmp_path / "on").metrics[-1]["eval_worst"] < -5
    )


def test_an_earlier_runs_usual_defaults_give_way_to_its_own(tmp_path):
    earlier = train_here(config("exact", {"federation.start": "random"}), tmp_path / "earlier")
    again = fedrac.config.load_config(
        earlier.folder / "config.toml", {"federation.start": "controller"}
    )
    own, again = resolve(config("exact"))[0], resolve(again)[0]
    assert again.ppo.twins and again.ppo.model_dump() == own.ppo.model_dump()
    assert again.federation.exchanges == own.federation.exchanges


def test_start_from_and_a_policy_file_go_on_as_gently_as_the_start(tmp_path):
    first = train_here(config("idle"), tmp_path / "first")
    scale = imitation_of(first).scale
    onward = small_on("tanks:Tank", {"start_from": str(first.folder), "federation.rounds": 1})
    folder = RunFolder(train_here(onward, tmp_path / "onward").folder)
    stored = folder.read_config()
    assert (stored.ppo.twins, stored.ppo.observation_clip) == (True, 10)
    assert folder.read_state(stored).imitation.scale == pytest.approx(scale, rel=0.6)

    own = tmp_path / "own"
    options = {"env": "tanks:Tank", "settings": {"import_path": stored.import_path}}
    fedrac.personalise(
        first.folder / "policy.safetensors", own, rounds=1, progress=False, **options
    )
    tuning = RunFolder(own / "fine-tuning")
    assert tuning.read_state(tuning.read_config()).imitation.scale == pytest.approx(scale, rel=0.6)
