import json
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import tanks
from helpers import assert_same_arrays, cli, small_on, train_here

import fedrac
from fedrac.backends.local import inline
from fedrac.cli.scores import closing_lines, evaluation_lines
from fedrac.evaluation import references
from fedrac.report.run_page import write_run_report
from fedrac.runs.train import carry_on, start
from fedrac.store.folder import RunFolder

STILL = {"ppo.learning_rate": 0.0, "ppo.actor_gain": 0.0}  # the valve stays at 5


def scored(folder, settings, env="tanks:Tank"):
    settings = STILL | {"federation.rounds": 1, "evaluation.episodes": 8} | settings
    train_here(small_on(env, settings), folder)
    return RunFolder(folder).read_evaluation()


def said(folder):
    return "\n".join(closing_lines(RunFolder(folder), RunFolder(folder).read_config()))


def test_references_earn_what_they_should_on_the_policys_own_episodes(tmp_path):
    settings = {"population.controller": "tanks:Drifting", "population.kwargs": {"gain": 0.0}}
    result = scored(tmp_path / "a", settings | {"evaluation.episodes": 30})
    drift = -sum((0.3 * step) ** 2 for step in range(tanks.STEPS))  # if it is made afresh
    assert result["references"] == {
        "controller": pytest.approx(drift),
        "untrained": 0,
        "random": pytest.approx(-tanks.STEPS * 10**2 / 12, rel=0.1),  # uniform from 0 to 10
    }
    lucky = scored(tmp_path / "b", settings | {"population.kwargs": {"gain": 0.0, "luck": 1e4}})
    assert lucky["comparisons"]["controller"]["interval"] == pytest.approx([-drift, -drift])
    assert lucky["comparisons"]["untrained"]["verdict"] == "ties"
    assert all(500 < client["stderr"] < 1600 for client in lucky["clients"])  # 1e4 / √(12 · 8)


def test_the_verdict_names_the_clients_on_which_the_policy_loses(tmp_path):
    (table := tmp_path / "tanks.csv").write_text("site,gain\nOslo,0\n<b>Rome,4\nBern,0\nRiga,0\n")
    settings = {"population.table": table, "population.name_column": "site"}
    result = scored(run := tmp_path / "run", settings | {"population.controller": "tanks:offset"})
    verdicts = {client["name"]: client["verdicts"]["controller"] for client in result["clients"]}
    assert verdicts == {"Oslo": "wins", "<b>Rome": "loses", "Bern": "wins", "Riga": "wins"}
    assert "Loses to your controller" in said(run) and "It loses on <b>Rome." in said(run)
    assert (
        "random" not in said(run) and "Beats a random policy" in write_run_report(run).read_text()
    )
    assert "It loses on &lt;b&gt;Rome." in write_run_report(run).read_text()
    printed = json.loads(cli("evaluate", run, "--json", "--workers=1").stdout)
    decisions = [client.pop("decision") for client in printed["clients"]]
    assert decisions[:2] == ["deploy the policy", "keep the controller"]
    assert printed == {key: result[key] for key in result.keys() - {"round", "format_version"}}


def test_one_episode_that_all_share_cannot_tell(tmp_path):
    result = scored(tmp_path, {"evaluation.episodes": 1, "evaluation.same_episodes": True})
    assert {each["verdict"] for each in result["comparisons"].values()} == {"cannot tell"}
    assert "Beats" not in said(tmp_path) and "Raise evaluation.episodes" in said(tmp_path)
    assert "by luck" not in said(tmp_path)  # which would only matter against a controller


def test_luck_is_not_ranked_and_the_same_episodes_remove_it(tmp_path):
    settings = {"population.kwargs": {"luck": 1e4}, "evaluation.references": []}
    apart = scored(tmp_path / "a", settings)
    assert len({client["return"] for client in apart["clients"]}) == 4
    assert "not ranked" in "".join(evaluation_lines(apart))
    assert "lowest first" not in write_run_report(tmp_path / "a").read_text()
    same = scored(tmp_path / "b", settings | {"evaluation.same_episodes": True})
    assert len({client["return"] for client in same["clients"]}) == 1


def test_references_play_once_on_a_sample_and_change_no_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(references, "MOST_CLIENTS", 2)
    played = Counter()

    @contextmanager
    def counting(config, clients):
        def count(tasks):
            played.update(task.player for task in tasks if not getattr(task, "fresh", False))
            return backend(tasks)

        with inline(config, clients) as backend:
            yield count

    settings = {"population.controller": "tanks:offset", "evaluation.every": 1}
    start(small_on("tanks:Tank", settings | {"federation.rounds": 2}), tmp_path / "a", counting)
    carry_on(tmp_path / "a", {"federation.rounds": 3}, counting)
    assert (played["random"], played["untrained"], played["controller"]) == (2, 2, 4 + 1)
    assert "on 2 of 4 clients" in write_run_report(tmp_path / "a").read_text()
    train_here(small_on("tanks:Tank", {"evaluation.every": 0}), tmp_path / "b")
    assert_same_arrays(tmp_path / "a", tmp_path / "b")


def test_a_plant_that_a_random_policy_breaks_keeps_its_score(tmp_path, caplog):
    result = scored(tmp_path, {"ppo.initial_std": 0.01}, env="tanks:Fragile")
    assert len(result["clients"]) == 4 and list(result["references"]) == ["untrained"]
    assert "left out of the scoring of 'random': OverflowError" in caplog.text


def test_held_out_clients_are_reported_apart(tmp_path):
    settings = {"population.holdout": 0.25, "population.vary": {"gain": {"uniform": [1.0, 4.0]}}}
    result = scored(tmp_path, settings)
    [apart] = [client["return"] for client in result["clients"] if client["held_out"]]
    trained = [client["return"] for client in result["clients"] if not client["held_out"]]
    assert (result["held_out"]["mean_return"], result["worst_return"]) == (apart, min(trained))
    last = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert (last["held_out_return"], last["eval_return"]) == (
        apart,
        pytest.approx(np.mean(trained)),
    )
    assert "Held out" in said(tmp_path)


@pytest.mark.parametrize(
    ("controller", "words"),
    [
        ("tanks:exakt", "Did you mean 'exact'"),
        ("rule", 'give "module:callable"'),
        (lambda observation: 0, "missing a required argument: 'observation'"),
        (lambda: 3, "returned 3"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: lambda level: [1, 2], r"should have the shape \(1,\)"),
        (lambda: lambda level: np.nan, "not finite"),
        (lambda: lambda level: level["depth"], "fails on every client tried: IndexError"),
    ],
)
def test_a_broken_controller_is_refused_before_training(tmp_path, controller, words):
    with pytest.raises(fedrac.BadInput, match=words):
        scored(tmp_path / "run", {"population.controller": controller})
    assert not (tmp_path / "run").exists()
