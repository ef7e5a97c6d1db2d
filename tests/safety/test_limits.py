"""Limits are learned client by client, and decide the verdict, the best policy and who deploys."""

import numpy as np
import pytest
from helpers import small_on, small_sac, train_here

import fedrac
from fedrac.cli.scores import closing_lines
from fedrac.evaluation.safety import with_final_decisions
from fedrac.learners.limits import Multipliers, spread
from fedrac.report.run_page import write_run_report
from fedrac.rollouts.trajectory import Episode
from fedrac.store.best import improves, read_best_evaluation
from fedrac.store.folder import RunFolder

# A correction reaches 6, and earns 10 an episode for each unit.
FLEET = {
    "population.controller": "kilns:steady",
    "safety.max_correction": 0.6,
    "population.clients": 3,
    "population.vary": {"ceiling": {"values": [4.5, 9.0, 10.0]}},
    "evaluation.episodes": 6,
}
DEPLOY, KEEP = "deploy the policy", "keep the controller"


def summary_of(run):
    folder = RunFolder(run.folder)
    return "\n".join(closing_lines(folder, folder.read_config()))


@pytest.mark.parametrize(
    ("small", "counts"),
    [(small_on, "running"), (small_on, "end"), (small_on, "cost"), (small_sac, "running")],
)
def test_a_limit_is_kept_on_the_one_client_where_it_binds(tmp_path, small, counts):
    settings = FLEET | {"population.kwargs": {"counts": counts}, "safety.limits": {"hot": 0.5}}
    settings |= {"population.context": ["ceiling"], "federation.rounds": 40, "evaluation.every": 4}
    settings |= (
        {"sac.steps": 50, "sac.learning_rate": 0.01, "sac.gamma": 0.5}
        if small is small_sac
        else {"ppo.epochs": 10, "ppo.steps": 256}
    )
    run = train_here(small("kilns:Kiln", settings), tmp_path)
    best = read_best_evaluation(RunFolder(tmp_path))
    tight, _, free = (client["return"] for client in best["clients"])
    assert best["breaking_clients"] == 0 and tight < 45 < free
    # The fleet's mean is a third of that client's. Without the limit, it would be 10 / 3.
    assert np.mean([record["train_hot"] for record in run.metrics[-15:]]) < 0.6


@pytest.fixture
def reckless(tmp_path):
    """It has learned to add all that it may, as nothing limited it."""
    settings = FLEET | {"federation.rounds": 20, "ppo.epochs": 10}
    return train_here(small_on("kilns:Kiln", settings), tmp_path / "reckless")


def test_every_tally_is_compared_and_a_broken_limit_is_never_a_win(reckless):
    free = fedrac.evaluate(reckless.folder)
    comparison = free["comparisons"]["controller"]
    assert comparison["verdict"] == "wins"
    hot = comparison["tallies"]["hot"]
    assert (hot["policy"], hot["controller"], hot["verdict"]) == (10 / 3, 0, "higher")
    assert comparison["tallies"]["fuel"]["policy"] == pytest.approx(free["mean_return"])
    assert [each["tallies"]["hot"]["policy"] for each in free["clients"]] == [10, 0, 0]
    assert "hot: 3.33 an episode, against 0. That is higher" in summary_of(reckless)
    assert "It is higher on client 0." in write_run_report(reckless.folder).read_text()

    for limit in (5, "controller"):  # the fleet's mean is within 5
        limited = fedrac.evaluate(reckless.folder, settings={"safety.limits": {"hot": limit}})
        assert limited["comparisons"]["controller"]["verdict"] == "cannot tell"
        assert [each["broken_limits"] for each in limited["clients"]] == [["hot"], [], []]
        assert [each["decision"] for each in limited["clients"]] == [KEEP, DEPLOY, DEPLOY]


@pytest.mark.parametrize("masks", [False, True])
def test_if_every_policy_breaks_a_limit_the_run_says_so_and_reaches_no_target(tmp_path, masks):
    settings = FLEET | {"safety.limits": {"hot": "controller", "fuel": 100}}
    first = train_here(
        small_on("kilns:Kiln", FLEET | {"federation.rounds": 20, "ppo.epochs": 10}),
        tmp_path / "first",
    )
    settings |= {"start_from": str(first.folder), "ppo.learning_rate": 0, "evaluation.target": 0}
    settings |= {"privacy.secure_aggregation": masks}
    run = train_here(small_on("kilns:Kiln", settings), tmp_path / "run")
    said = summary_of(run)
    assert len(run.metrics) == 3 and run.metrics[-1]["eval_breaking_clients"] == 1
    if masks:
        assert "1 of the clients break a limit" in said and "2 of 3 clients should deploy" in said
        assert not read_best_evaluation(RunFolder(run.folder))["clients"]
    else:
        assert "Breaks a limit, so it does not beat your controller" in said
        assert "hot passes the controller's on client 0." in said
        assert "fuel stays within 100 on every client." in said
        assert f"For client 1, client 2: {DEPLOY}." in said and f"For client 0: {KEEP}." in said
    assert "Is it safe to deploy?" in write_run_report(run.folder).read_text()


def test_the_best_policy_breaks_a_limit_only_if_all_do():
    def evaluation(*clients):
        entries = [{"id": n, "return": x, "broken_limits": b} for n, (x, b) in enumerate(clients)]
        return {"mean_return": 0, "clients": entries}

    safe = evaluation((1, []), (1, []))
    risky = evaluation((9, ["hot"]), (9, []))
    worse = evaluation((99, ["hot"]), (99, ["hot"]))
    assert improves(safe, risky) and improves(risky, worse)
    assert not improves(risky, safe) and not improves(worse, risky)
    assert improves(evaluation((10, []), (10, ["hot"])), risky)
    assert improves(evaluation(*[(2, ["hot"])] * 3), evaluation((1, []), *[(1, ["hot"])] * 2))


def test_a_limit_broken_on_the_episodes_that_chose_a_policy_keeps_the_controller():
    chosen = {"clients": [{"id": 0, "broken_limits": ["hot"]}, {"id": 1}, {"id": 2}]}
    fresh = {"clients": [{"id": 0, "decision": DEPLOY}, {"id": 1, "decision": DEPLOY}]}
    final = with_final_decisions(chosen, fresh)
    assert [each["decision"] for each in final["clients"]] == [KEEP, DEPLOY, KEEP]
    assert [each["decision"] for each in final["confirmed"]["clients"]] == [KEEP, DEPLOY]


@pytest.mark.parametrize("counts", ["running", "end"])
def test_an_episode_that_is_cut_short_keeps_no_limit(tmp_path, counts):
    settings = {"safety.limits": {"fuel": 1000}, "evaluation.max_steps": 3}
    run = train_here(
        small_on("kilns:Kiln", settings | {"population.kwargs.counts": counts}), tmp_path
    )
    assert "fuel passes, or for cut episodes may pass, 1000 on every client." in summary_of(run)


def test_personalise_can_keep_the_controller(reckless, tmp_path):
    settings = {"safety.limits": {"hot": 0}, "ppo.learning_rate": 0}
    options = {"rounds": 1, "episodes": 6, "settings": settings, "progress": False}
    clients = fedrac.personalise(reckless.folder, tmp_path / "own", **options)["clients"]
    assert [each["decision"] for each in clients] == [KEEP, DEPLOY, DEPLOY]
    assert clients[0]["broken_limits"] == ["hot"]
    assert clients[0]["controller"] == pytest.approx(30, abs=2)
    assert f"For client 0: {KEEP}." in (tmp_path / "own/report.html").read_text()


def test_a_multiplier_rises_with_an_excess_and_falls_back_without():
    config = fedrac.Config(safety={"limits": {"hot": 0.1, "wear": "controller"}})
    usual = [Episode(0, {"hot": 0, "wear": wear}) for wear in (900, 1100)]
    multipliers = Multipliers.of(config, {}, usual)
    assert multipliers.limits.tolist() == [0.1, 1000]
    history = []
    for hot in (1, 1, 1, *[0] * 30):
        episodes = [Episode(0, {"hot": hot, "wear": 900})] + [
            Episode(0, {"hot": 0, "wear": 900})
        ] * 3
        multipliers = multipliers.after(config, episodes)
        history.append(multipliers.values.tolist())
    hot, wear = np.transpose(history)
    assert 1 < hot[0] < hot[1] < hot[2] and hot[-1] == 0
    assert wear == pytest.approx(1)  # it is just where training aims, a tenth under the limit


def test_a_cost_that_comes_at_the_end_is_shared_among_its_steps():
    unknown = np.nan
    costs = np.array([[unknown, unknown, 6, 1, unknown, unknown, 4, unknown]]).T
    expected = [2, 2, 2, 1, unknown, 2, 2, unknown]
    np.testing.assert_array_equal(spread(costs, [2, 4])[:, 0], expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"safety.limits": {"hto": 1}}, "names 'hto'.* It gave: hot, fuel"),
        ({"safety.limits": {"hot": "controler"}}, 'a number or "controller"'),
        ({"safety.limits": {"hot": True}}, 'a number or "controller"'),
        ({"safety.limits": {"hot": "controller"}}, "need a controller"),
        ({"safety.limits": dict.fromkeys("abcdefghi", 1)}, "up to 8 tallies"),
        ({"safety.limits": {"hot": 1}, "federation.order": "two-stage"}, "two-stage"),
        ({"safety.limits": {"hot": 1}, "federation.mode": "pooled"}, "pooled"),
        ({"safety.limits": {"hot": 1}, "privacy.epsilon": 1}, r"privacy\.epsilon"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, words):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(small_on("kilns:Kiln", settings), tmp_path / "run")


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.order": "critic-first", "federation.strategy": "scaffold"},
        {"federation.local_rollouts": 2, "federation.strategy": "fedkl"},
        {"federation.mode": "alone", "population.keep_alive": True},
        {"federation.strategy": "clustered", "federation.exchanges": 2},
        {"federation.strategy": "fedper", "ppo.adaptive": False},
    ],
)
def test_it_trains_beside_other_features(tmp_path, settings):
    settings = settings | {"safety.limits": {"fuel": 20}}  # a random policy burns 50
    run = train_here(small_on("kilns:Kiln", settings), tmp_path)
    assert not any(record["left_out"] for record in run.metrics)
    assert 1 < run.metrics[0]["multiplier"] < run.metrics[-1]["multiplier"]


def test_a_slow_clients_limit_is_learned_and_is_checked_before_it_deploys(tmp_path):
    slow = {"population.speeds": [0.4, 1, 1], "federation.staleness": 5}
    settings = FLEET | slow | {"safety.limits": {"hot": 0.5}, "population.context": ["ceiling"]}
    settings |= {"federation.clients_per_round": 3, "federation.rounds": 60, "evaluation.every": 4}
    settings |= {"ppo.epochs": 10, "ppo.steps": 256}
    train_here(small_on("kilns:Kiln", settings), tmp_path)
    best = read_best_evaluation(RunFolder(tmp_path))
    tight, _, free = (client["return"] for client in best["clients"])
    assert best["breaking_clients"] == 0 and tight < 45 < free
