"""A policy for each client: fine-tuned, chosen on some episodes and measured on others."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from helpers import TESTS, cli, small_on, train_here
from levers import Lever

import fedrac
from fedrac.backends.local import inline
from fedrac.config.base import with_values
from fedrac.federation.outcomes import Failure
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.initial import initial_state
from fedrac.models.policy_file import save_policy
from fedrac.personal.choosing import choose
from fedrac.runs.resolve import resolve
from fedrac.runs.trained import policy_for

pytestmark = pytest.mark.usefixtures("no_workers")

TABLE = "site,target,broken\n<b>north</b>,0.6,false\nsouth,-0.6,false\neast,0.7,false\n"
QUICK = {"ppo.learning_rate": 0.02}
SEEN = np.linspace(0, 10, 7, dtype=np.float32)[:, None]
LEVER = {"env": "levers:Lever", "settings": QUICK | {"import_path": str(TESTS)}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With a table, names, a context, a held-out client and exchanges. It hardly learns."""
    (table := tmp_path_factory.mktemp("levers") / "fleet.csv").write_text(TABLE)
    settings = {"population.table": str(table), "population.clients": 3}
    settings |= {"population.name_column": "site", "population.context": ["target"]}
    settings |= {"population.holdout": 0.3, "federation.clients_per_round": 2}
    settings |= {"federation.exchanges": 2, "federation.rounds": 1, "ppo.initial_std": 0.3}
    return train_here(small_on("levers:Lever", settings), table.with_name("run")).folder


def personalised(source, out, **options):
    options = {"rounds": 10, "settings": QUICK, "progress": False} | options
    return fedrac.personalise(source, out, **options)


def actions(out, client):
    return fedrac.load_policy(out / f"clients/{client}").act(SEEN)


def test_each_client_gets_a_policy_that_suits_it(run, tmp_path):
    result = personalised(run, tmp_path)
    for client, target in zip(result["clients"], (0.6, -0.6, 0.7), strict=True):
        assert client["policy"] == "own"
        assert client["before"] == pytest.approx(-(target**2), abs=0.1) and client["after"] > -0.05
        assert actions(tmp_path, client["id"])[3] == pytest.approx(target, abs=0.2)
        assert fedrac.load_policy(tmp_path / f"clients/{client['id']}").context == {
            "target": target
        }
    assert sum(client["held_out"] for client in result["clients"]) == 1
    assert fedrac.evaluate(tmp_path)["mean_return"] == pytest.approx(result["summary"]["after"])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;north" in page and "<b>north" not in page and "held out" in page


def test_a_client_keeps_the_shared_policy_if_its_own_is_worse(run, tmp_path):
    (module := tmp_path / "contrary.py").write_text(
        "import fedrac\n"
        "class Backwards(fedrac.Loss):\n"
        "    def actor(self, batch): return (batch.log_ratio * batch.advantages).mean()"
    )
    (tmp_path / "levers.py").write_text((TESTS / "levers.py").read_text())
    settings = QUICK | {"ppo.loss": "contrary:Backwards", "import_path": str(module.parent)}
    result = personalised(run, out := tmp_path / "out", rounds=2, settings=settings)
    assert result["summary"]["own"] == 0 and result["summary"]["interval"] == [0, 0]
    np.testing.assert_array_equal(
        actions(out, 1), fedrac.load_policy(run).given(target=-0.6).act(SEEN)
    )


def test_a_policy_that_won_by_luck_is_not_reported_as_better(monkeypatch):
    monkeypatch.setattr("fedrac.evaluation.comparisons.ALPHA", 0.5)  # so that many are lucky
    settings = {"population.clients": 80, "evaluation.episodes": 6, "ppo.actor_gain": 0}
    config, clients = resolve(small_on("levers:Gamble", settings))
    with inline(config, clients) as backend:
        shared = initial_state(send := Dispatcher(config, clients, backend))
        bold = shared.weights["actor"].copy()
        bold[-2] = 1  # the output's bias
        tuned = replace(shared, weights=shared.weights | {"actor": bold})
        lucky = [c for c in choose(send, shared, tuned, range(80), ()) if c.policy == "own"]
    assert 10 < len(lucky) < 30  # one in four, by about 0.5
    assert abs(np.mean([choice.after - choice.before for choice in lucky])) < 0.25


def test_a_policy_that_wins_and_then_fails_is_not_deployed():
    config, clients = resolve(small_on("levers:Lever", {"population.kwargs": {"target": 1.0}}))
    config = with_values(config, {"evaluation.episodes": 6})
    with inline(config, clients) as backend:

        def fails_when_measured(tasks):
            trips = [
                t.client == 0 and not getattr(t, "fresh", False) and t.weights["actor"][-2] == 1
                for t in tasks
            ]
            outcomes = zip(trips, backend(tasks), strict=True)
            return [Failure(0, "it tripped") if trip else outcome for trip, outcome in outcomes]

        shared = initial_state(Dispatcher(config, clients, backend))
        bold = shared.weights["actor"].copy()
        bold[-2] = 1  # the output's bias
        tuned = replace(shared, weights=shared.weights | {"actor": bold})
        send = Dispatcher(config, clients, fails_when_measured)
        tripped, sound = choose(send, shared, tuned, [0, 1], ())
    assert (tripped.policy, sound.policy) == ("shared", "own")
    assert tripped.after == tripped.before == pytest.approx(-1, abs=0.1)


def test_what_a_personalisation_cannot_do_is_said(run, tmp_path):
    with pytest.raises(fedrac.BadInput, match="initial_std has no effect"):
        personalised(run, tmp_path, rounds=1, settings={"ppo.initial_std": 0.001})
    personalised(run, tmp_path, rounds=1)
    with pytest.raises(fedrac.BadInput, match="is no run"):
        policy_for(tmp_path, 0, best=True)


@pytest.mark.parametrize("stop_at", [("train", 2, 0), ("score", 0, 2)])
def test_an_interrupted_one_goes_on_to_the_same_result(run, tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr("fedrac.personal.run.CLIENTS_AT_ONCE", 2)
    whole, asked = personalised(run, tmp_path / "whole", rounds=3), []

    @contextmanager
    def interrupted_once(config, clients):
        def send(tasks):
            asked.append((tasks[0].kind, tasks[0].round, tasks[0].client))
            if asked[-1] == stop_at and asked.count(stop_at) == 1:
                raise KeyboardInterrupt
            return backend(tasks)

        with inline(config, clients) as backend:
            yield send

    monkeypatch.setattr("fedrac.personal.run.choose_backend", lambda *_: interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        personalised(run, out := tmp_path / "cut", rounds=3)
    with pytest.raises(fedrac.BadInput, match="unfinished"):
        fedrac.evaluate(out)
    assert personalised(run, out, rounds=3) == whole
    assert asked.count(("train", 1, 0)) == 1 and asked.count(("score", 0, 0)) == 2
    np.testing.assert_array_equal(actions(out, 2), actions(tmp_path / "whole", 2))


def test_the_command_takes_more_rounds_on_any_number_of_workers(run, tmp_path):
    whole = personalised(run, tmp_path / "whole", rounds=3)
    personalised(run, out := tmp_path / "out", rounds=1)
    flags = "--rounds=3", f"--out={out}", "--workers=2", "--set=ppo.learning_rate=0.02"
    assert "Own policies  3 of 3" in cli("personalise", run, *flags).stdout
    assert json.loads((out / "personalisation.json").read_text())["clients"] == whole["clients"]
    assert cli("export", out, "--client=1", f"--onnx={out / 'a.onnx'}").returncode == 0
    for options, words in [({"rounds": 2}, "has done 3 rounds"), ({"seed": 1}, "another seed")]:
        with pytest.raises(fedrac.BadInput, match=words):
            personalised(run, out, **options)
    with pytest.raises(fedrac.BadInput, match="another policy"):
        personalised(tmp_path / "whole", out)
    with pytest.raises(fedrac.BadInput, match="made by fedrac personalise"):
        fedrac.resume(out)


def test_a_new_client_that_fails_keeps_the_shared_policy_and_the_rest_go_on(run, tmp_path):
    (table := tmp_path / "new.csv").write_text("site,target,broken\na,0.5,true\nb,0.5,false\n")
    result = personalised(
        run, out := tmp_path / "out", settings=QUICK | {"population.table": table}
    )
    broken, sound = result["clients"]
    assert (broken["policy"], broken["after"], sound["policy"]) == ("shared", None, "own")
    assert result["summary"]["after"] == pytest.approx(sound["after"])
    np.testing.assert_array_equal(
        actions(out, 0), fedrac.load_policy(run).given(target=0.5).act(SEEN)
    )
    assert "of 1 in 2 clients" in (out / "report.html").read_text()


def test_a_policy_file_and_one_environment_are_enough(run, tmp_path):
    file, policy = run / "policy.safetensors", fedrac.load_policy(run).given(target=0.6)
    own = {"population.kwargs": {"target": 0.6}, "population.keep_alive": True, "ppo.steps": 256}
    options = LEVER | {"settings": LEVER["settings"] | own}
    assert personalised(file, tmp_path / "a", **options)["summary"]["after"] > -0.05
    options["settings"] |= {"ppo.learning_rate": 0}
    personalised(file, tmp_path / "b", rounds=1, **options)
    np.testing.assert_array_equal(actions(tmp_path / "b", 0), policy.act(SEEN))

    flags = "--env=levers:Lever", "--kwarg=target=0.6", "--json"
    scored = json.loads(cli("evaluate", tmp_path / "a/clients/0", *flags, cwd=TESTS).stdout)
    assert scored["mean_return"] > -0.05 and not scored["references"]


def test_a_policy_file_names_its_wrappers_and_never_runs_them(run, tmp_path):
    policy = replace(fedrac.load_policy(run).given(target=0), wrappers=[{"name": "absent:Wrapper"}])
    save_policy(policy, file := tmp_path / "wrapped.safetensors")
    with pytest.raises(fedrac.BadInput, match=r"absent:Wrapper.*--wrapper"):
        personalised(file, tmp_path / "out", rounds=1, **LEVER)
    allowed = LEVER["settings"] | {"population.allow": ["missing-wrappers"]}
    personalised(file, tmp_path / "out", rounds=1, env=LEVER["env"], settings=allowed)
    assert fedrac.load_policy(tmp_path / "out/clients/0").context == {"target": 0}


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("", {"rounds": 0}, "rounds is 0"),
        ("", {"episodes": 2}, "6 episodes or more"),
        ("", {"settings": {"ppo.actor_hidden": [4]}}, "part of the trained policy"),
        ("", {"settings": {"federation.exchanges": 2}}, "not 'federation.exchanges'"),
        ("policy.safetensors", {}, "with --env"),
        ("policy.safetensors", LEVER, "--kwarg target=VALUE"),
        ("policy.safetensors", LEVER | {"best": True}, "is no run"),
        ("policy.safetensors", {"settings": {"population.clients": 2}}, "one environment"),
        ("absent.safetensors", LEVER, "no policy at"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, tmp_path, source, options, words):
    with pytest.raises(fedrac.BadInput, match=words):
        personalised(run / source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_runs_folder_is_not_written_over(run):
    with pytest.raises(fedrac.BadInput, match="holds other results"):
        personalised(run, run)


def test_a_run_on_a_lambda_takes_it_again_and_keeps_its_personal_parts(tmp_path):
    class Heads(fedrac.FedAvg):
        def personal_parts(self):
            return ["1/biases"]

    env = lambda: Lever(0.5)  # noqa: E731
    run = train_here(small_on(env, {"federation.strategy": Heads}), tmp_path / "run").folder
    for rounds in (1, 2):
        still = {"ppo.learning_rate": 0}
        personalised(run, out := tmp_path / "out", env=env, rounds=rounds, settings=still)
    own = fedrac.load_policy(out, client=1).layers[-1][1]
    np.testing.assert_array_equal(own, policy_for(run, 1).layers[-1][1])
    assert (actions(out, 1) != actions(out, 2)).all()


def test_a_lost_policy_is_written_again_but_not_over_the_users_file(run, tmp_path):
    personalised(run, tmp_path, rounds=2)
    file = tmp_path / "clients/1/policy.safetensors"
    before = actions(tmp_path, 1)
    file.unlink()
    personalised(run, tmp_path, rounds=2)
    assert (actions(tmp_path, 1) == before).all()
    file.write_text("mine")
    with pytest.raises(fedrac.BadInput, match="did not write"):
        personalised(run, tmp_path, rounds=2)
    assert file.read_text() == "mine"
