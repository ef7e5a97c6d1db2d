"""Both protections among real processes."""

import json
import re

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, cli, small, train_here

import fedrac
from fedrac.runs.resolve import resolve
from fedrac.sites.status import read_status
from fedrac.store.checkpoint import load_checkpoint

SECURE = {"privacy.secure_aggregation": True}
LIGHT = SECURE | {"evaluation.every": 0, "sites.deadline": 4}


def test_sites_give_the_simulations_arrays_and_send_only_payloads(world, relay):
    settings = {"population.clients": 3, "federation.rounds": 2, "federation.exchanges": 2}
    config, clients = resolve(small(SECURE | settings))
    run = world.serve_config(config)
    between = relay()
    sites = [
        world.join(
            site,
            f"--env={config.population.env}",
            f"--kwarg=shift={params['shift']!r}",
            "--require=secure-aggregation",
            url=between.url,
        )
        for site, params in enumerate(clients)
    ]
    local = train_here(config, world.folder / "local")
    assert run.result(200).mean_return == local.mean_return
    assert_same_arrays(world.run, local.folder)
    for site in sites:
        site.ends()
    sent = b"".join(between.up)
    assert set(re.findall(rb'"([a-z]+)(?:/[a-z0-9/]+)?":\{"dtype"', sent)) == {
        b"facts",
        b"payloads",
    }
    assert b'"steps"' not in sent and b'"metrics"' not in sent
    own = next(world.folder.glob("*site-0/metrics.jsonl")).read_text().splitlines()
    assert json.loads(own[-1])["kl"] > 0


def group_of(world, site):
    return read_status(world.run)["sites"][site]["group"]


@pytest.mark.parametrize("step", ["advertise", "mask"])
def test_a_site_that_dies_takes_only_its_own_group_out(world, advance, step):
    actors = []
    settings = LIGHT | {"federation.rounds": 3}
    run = world.serve(6, settings, lambda _: actors.append(arrays(world.run)["actor"]))
    for site in range(6):
        world.light_site(site, *[f"2={step}"] * (site == 0), script="masked_site.py")
    counted = [line["clients"] for line in world.give_up_on_the_rest(run, advance, 5).metrics]
    others = sorted(set(range(6)) - set(group_of(world, 0)))
    assert len(others) == 3 and counted == [list(range(6)), others, others]
    np.testing.assert_allclose(np.diff(actors, axis=0), np.mean(2 ** np.array(others)), rtol=1e-5)


def test_after_a_revocation_the_operator_decides_whether_the_group_goes_on(world):
    said = []

    def between_rounds(record):
        if record["round"] == 1:
            large = next(site for site in range(7) if len(group_of(world, site)) == 4)
            said.extend([large, cli("revoke", world.run, large).stdout])
        elif record["round"] == 2:
            said.append(cli("status", world.run).stdout)
            assert cli("revoke", world.run, said[0], "--regroup").returncode == 0

    settings = LIGHT | {"federation.rounds": 3, "federation.clients_per_round": 6}
    run = world.serve(7, settings, between_rounds)
    for site in range(7):
        world.light_site(site, script="masked_site.py")
    assert [len(line["clients"]) for line in run.result(200).metrics] == [7, 3, 6]
    revoked, warned, status = said
    assert "the coordinator can work out" in warned and "--regroup" in warned
    assert f"its group sits out, as site {revoked} is revoked" in status
    assert "would hide nobody" in cli("invite", world.run, revoked).stderr


def test_sites_train_under_differential_privacy(world):
    private = {"privacy.epsilon": 8.0, "evaluation.every": 0, "federation.rounds": 2}
    wide = {"ppo.actor_hidden": [64, 64], "federation.exchanges": 2}
    states, checkpoint = [], world.run / "checkpoint.safetensors"
    run = world.serve(2, private | wide, lambda _: states.append(load_checkpoint(checkpoint)))
    sites = [world.light_site(site) for site in range(2)]
    *_, last = run.result(200).metrics
    assert last["clients"] == [0, 1] and 7.9 < last["epsilon"] <= 8
    noise = 0.1 * last["noise_multiplier"] * (2 / 0.45) ** 0.5 / 2 * 2**0.5
    change = states[1].weights["actor"] - states[0].weights["actor"]
    rate = states[0].learner_memory["rate_share"]  # it follows the KL, whose noise is secret
    assert np.std(change) == pytest.approx(rate * noise, rel=0.07)
    assert abs(np.mean(change)) < 0.05  # though each site added 1 to every weight
    for site in sites:
        site.ends()
        assert site.policy.read_bytes() == (world.run / "policy.safetensors").read_bytes()


def test_with_too_few_left_the_round_fails_cleanly(world):
    run = world.serve(3, LIGHT | {"sites.deadline": 2, "federation.rounds": 6})
    for site in range(3):
        world.light_site(site, *["2=mask"] * (site == 1), script="masked_site.py")
    with pytest.raises(fedrac.RunFailed, match=r"Secure aggregation.*(Client|[Ss]ite) 1"):
        run.result(200)
    assert fedrac.load_policy(world.run)


def test_a_site_can_insist_on_masks(world):
    run = world.serve(1, {"federation.rounds": 1})
    insisting = world.join(0, "--env=Pendulum-v1", "--require=secure-aggregation")
    insisting.ends(2, "requires secure aggregation")
    world.light_site(0).ends()
    run.result(200)
