import numpy as np
import pytest
from helpers import assert_same_arrays, random_policy, resume_here, small, train_here
from scipy import special

from fedrac import BadInput, evaluate
from fedrac.backends.local import inline, make_host
from fedrac.config import load_config
from fedrac.envs.tabular import RandomMDP, WindyGrid
from fedrac.learners.registry import learner_for
from fedrac.rollouts.solved import SolvedSimulator, as_table
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve

pytestmark = pytest.mark.usefixtures("no_workers")

NEURAL = {"analysis.actor": "two-layer", "analysis.critic": "two-layer", "analysis.width": 16}


def tabular(settings=None):
    return load_config(
        "tabular", {"population.clients": 3, "federation.rounds": 4} | (settings or {})
    )


def test_actor_first_has_no_aggregation_error(tmp_path):
    for record in train_here(tabular(), tmp_path).metrics:
        assert (record["clients"], record["omega"]) == ([0, 1, 2], 0)
        assert record["kappa"] > 1e-3
        assert record["critic_error_local"] < 1e-6 < record["critic_error_federation"]


def test_critic_firsts_logits_differ_by_the_differences_in_q_over_beta():
    config, clients = resolve(tabular({"federation.order": "critic-first"}))
    host, sent = make_host(config, clients), []
    federation = coordinator_for(
        config, clients, lambda tasks: sent.append([*map(host, tasks)]) or sent[-1]
    )
    first = first_state(federation)
    state, record = federation.run_round(first)
    fitted = [first.weights["actor"] + report.changes["actor"] for report in sent[-2]]
    networks, uniform = learner_for(config, state.spaces), np.full((25, 4), 0.25)
    logits = np.array([networks.acting_network(actor, 1).layers[0][0].T for actor in fitted])
    mdps = [WindyGrid(**client).mdp for client in clients]
    exact = np.array([mdp.action_values(uniform, 0.9) for mdp in mdps])
    gap = logits[0] - logits[1] - (exact[0] - exact[1]) / 0.1
    assert np.ptp(gap, axis=1) == pytest.approx(0, abs=1e-5)  # the same for every action

    # Definition 4.5 and Lemma 4.6, term by term.
    merged = special.softmax(logits.mean(0), axis=-1)
    weights = np.array([mdp.visitation(uniform, 0.9)[:, None] * merged for mdp in mdps])
    kappa = (weights * np.abs(exact[:, None] - exact).mean(1)).sum() / 3
    omega = abs((weights * (np.log(merged) - special.log_softmax(logits, axis=-1))).sum() / 3)
    assert (record["kappa"], record["omega"]) == pytest.approx((kappa, omega), 1e-3)


@pytest.mark.parametrize("order", ["actor-first", "critic-first"])
def test_identical_clients_reach_value_iterations_optimum(order, tmp_path):
    settings = {
        "population.env": "fedrac.envs.tabular:RandomMDP",
        "population.kwargs.heterogeneity": 0,
        "federation.order": order,
        "federation.rounds": 60,
        "analysis.beta": 0.03,
    }
    run, mdp, values = train_here(tabular(settings), tmp_path), RandomMDP(0, 0).mdp, np.zeros(12)
    for _ in range(300):
        values = (mdp.rewards + 0.9 * mdp.transitions @ values).max(1)
    assert run.mean_return == pytest.approx(mdp.start @ values, abs=1e-3)
    assert run.mean_return == pytest.approx(mdp.expected_return(as_table(run.policy), 0.9))
    assert {record["kappa"] for record in run.metrics} == {0}


def test_sampled_states_follow_the_exact_visitation():
    env = RandomMDP()
    simulator = SolvedSimulator(env, env.mdp, 0.9, timeout=600)
    policy = random_policy(simulator.spaces)
    steps = simulator.collect(policy, policy.noise(np.random.default_rng(0), 20_000), 0).steps
    assert steps.observations.mean(0) == pytest.approx(
        env.mdp.visitation(as_table(policy), 0.9), abs=0.01
    )


def test_a_sampled_table_nears_the_exact_critic(tmp_path):
    settings = {
        "analysis.critic": "table",
        "analysis.beta": 1000,
        "ppo.steps": 1024,
        "federation.rounds": 20,
    }
    alike = {
        "population.env": "fedrac.envs.tabular:RandomMDP",
        "population.kwargs.heterogeneity": 0,
    }
    first, *_, last = train_here(tabular(settings | alike), tmp_path).metrics
    assert last["global_critic_error_local"] < first["global_critic_error_local"] / 20


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold"])
def test_the_weights_never_leave_the_ball(strategy):
    settings = {
        "analysis.radius": 0.05,
        "analysis.critic_noise": 0.01,
        "federation.strategy": strategy,
    }
    config, clients = resolve(tabular(NEURAL | settings))
    distances = []
    with inline(config, clients) as backend:
        federation = coordinator_for(config, clients, backend)
        state = start = first_state(federation)

        def measuring(tasks):
            reports = backend(tasks)
            distances.extend(
                np.linalg.norm(task.weights[name] + change - start.weights[name])
                for task, report in zip(tasks, reports, strict=True)
                for name, change in report.changes.items()
            )
            return reports

        federation.send.backend = measuring
        for _ in range(4):
            state, _ = federation.run_round(state)
    assert len(distances) == 4 * 3 * 2
    assert max(distances) == pytest.approx(0.05, 1e-4)


@pytest.mark.parametrize("settings", [{}, NEURAL, {"analysis.actor": "log-linear"}], ids=str)
def test_the_analysed_learner_resumes_to_the_same_bits(settings, tmp_path):
    settings |= {"federation.strategy": "scaffold"}
    train_here(tabular(settings), tmp_path / "whole")
    train_here(tabular(settings | {"federation.rounds": 2}), tmp_path / "parts")
    assert_same_arrays(tmp_path / "whole", resume_here(tmp_path / "parts", 4).folder)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"federation.order": "two-stage"},
        {"population.keep_alive": True},
        {"analysis.learner": "analysed", "analysis.beta": 0.01},
    ],
    ids=str,
)
def test_diagnostics_do_not_change_training(settings, tmp_path):
    plain = train_here(small(settings), tmp_path / "plain")
    measured = train_here(small(settings | {"diagnostics.every": 1}), tmp_path / "measured")
    assert_same_arrays(plain.folder, measured.folder)
    assert "kappa" not in plain.metrics[0]
    for record in measured.metrics:
        assert record["kappa"] > 0
        assert record["omega"] > 0
        assert -1 < record["agreement"] < 1


def test_another_evaluation_seed_scores_the_same_network(tmp_path):
    run = train_here(tabular(NEURAL), tmp_path)
    assert evaluate(tmp_path, settings={"seed": 1}, workers=1)["mean_return"] == run.mean_return


def test_a_softmax_policy_learns_to_balance(tmp_path):
    assert (
        train_here(load_config("analysed-poles", {"federation.rounds": 20}), tmp_path).mean_return
        > 120  # a random policy gets about 22
    )


def test_a_gaussian_policy_learns_to_balance(tmp_path):
    assert (
        train_here(load_config("analysed-pendulums"), tmp_path).mean_return > 100
    )  # it starts below 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"population.env": "CartPole-v1", "population.vary": {}, "population.kwargs": {}},
            "Discrete",
        ),
        (
            {"population.env": "FrozenLake-v1", "population.vary": {}, "population.kwargs": {}},
            "exact",
        ),
        ({"population.kwargs.heterogeneity": 2}, "from 0.0 to 1"),
        ({"population.kwargs.size": 1000}, "size"),
        ({"ppo.gamma": 1}, "below 1"),
    ],
)
def test_what_cannot_be_solved_is_refused(settings, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        train_here(tabular(settings), tmp_path)
