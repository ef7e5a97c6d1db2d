"""Whole runs under masks: what can be solved for from all the sums that were ever opened."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from masked_fleet import MaskedFleet, report_of, singled_out

import fedrac
from fedrac.federation.outcomes import Failure, FailureCode
from fedrac.federation.server.initial import initial_state
from fedrac.privacy.groups import Fleet, with_new_groups
from fedrac.privacy.state import StoredPrivacyState, open_privacy_state
from fedrac.report.verdicts import privacy_in_words
from fedrac.runs.loop import coordinator_for
from fedrac.runs.resolve import resolve
from fedrac.store.metrics import read_metrics


def ledger_of(fleet):
    return StoredPrivacyState(folder=fleet.folder / "secret")


def groups_of(fleet):
    return [group.members for group in ledger_of(fleet).groups()]


def test_the_measure_finds_the_sites_that_changing_sums_give_away():
    assert singled_out([(0, 1, 2), (3, 4, 5), range(6)], 6) == []
    assert {3} in singled_out([(0, 1, 2), (0, 1, 2, 3)], 4)
    assert singled_out([(0, 1, 2), (0, 1, 3)], 4) == [{2, 3}]


@pytest.mark.parametrize(("sites", "per_round"), [(7, 3), (16, 16), (20, 6)])
def test_a_run_sums_only_its_groups(sites, per_round, tmp_path):
    fleet = MaskedFleet(tmp_path, sites, federation={"rounds": 12, "clients_per_round": per_round})
    lines, groups = fleet.run().metrics, groups_of(fleet)
    assert sorted(site for group in groups for site in group) == list(range(sites))
    assert set(fleet.opened) == set(groups) and {len(group) for group in groups} <= {3, 4}
    assert not singled_out([*fleet.opened, *(line["clients"] for line in lines)], sites)
    assert all(per_round <= len(line["clients"]) < per_round + 4 for line in lines)
    assert {site for line in lines for site in line["clients"]} == set(range(sites))
    assert lines[-1]["eval_return"] == pytest.approx((sites - 1) / 20)


@pytest.mark.parametrize("seed", range(6))
def test_no_absence_invitation_revocation_or_restart_singles_a_site_out(seed, tmp_path):
    rng = np.random.default_rng(seed)
    federation = {"rounds": 14, "exchanges": 1 + seed % 2}
    fleet = MaskedFleet(tmp_path, int(rng.integers(9, 15)), federation=federation)

    def fault(task):
        if rng.random() < 0.002:
            raise KeyboardInterrupt
        return Failure(task.client, "late", absent=True) if rng.random() < 0.03 else None

    def change(_):
        fleet.size += int(rng.random() < 0.5)
        fleet.absent = {site for site in range(fleet.size) if rng.random() < 0.1}
        if rng.random() < 0.15:
            fleet.revoked.add(int(rng.integers(fleet.size)))

    fleet.fault, run = fault, None
    for _ in range(40):
        with suppress(KeyboardInterrupt, fedrac.RunFailed):
            run = fleet.run(change)
            break
        change(None)
    assert run and len(set(fleet.opened)) > 2
    recorded = [line["clients"] for line in run.metrics]
    assert not singled_out([*fleet.opened, *recorded], fleet.size)


@pytest.mark.parametrize("seed", range(30))
def test_regrouping_reveals_nothing_that_is_not_about_a_revoked_site(seed):
    rng, groups, ever = np.random.default_rng(seed), [], set()
    fleet = Fleet(int(rng.integers(3, 12)))
    for _ in range(25):
        groups = with_new_groups(groups, fleet, seed)
        ever |= {group.members for group in groups}
        revoked = fleet.revoked | {site for site in range(fleet.size) if rng.random() < 0.03}
        released = fleet.released | {site for site in revoked if rng.random() < 0.5}
        absent = frozenset(site for site in range(fleet.size) if rng.random() < 0.2)
        fleet = Fleet(fleet.size + int(rng.random() < 0.4), revoked, absent, released)
    assert min(map(len, ever)) >= 3
    assert all(pair & fleet.released for pair in singled_out(ever, fleet.size))


def test_a_group_sits_out_while_a_member_is_away_and_newcomers_wait(tmp_path):
    fleet = MaskedFleet(tmp_path, 6, federation={"rounds": 4})

    def change(record):
        fleet.absent = {0} if record["round"] == 1 else set()
        fleet.size += 1

    _, away, waiting, grown = fleet.run(change).metrics
    ours, others, new = sorted(groups_of(fleet))
    assert (away["clients"], new) == (list(others), (6, 7, 8))
    reasons = {entry["client"]: entry["cause"] for entry in away["sitting_out"]}
    assert {reasons[site] for site in ours} == {"its group sits out, as site 0 is away"}
    assert [entry["client"] for entry in away["eval_left_out"]] == [*ours, 6]
    assert waiting["clients"] == list(range(6))
    assert "waits for a group" in waiting["sitting_out"][0]["cause"]
    assert "sitting_out" not in grown and grown["eval_return"] == pytest.approx(0.4)


def test_a_site_that_is_away_at_the_start_holds_up_no_group(tmp_path):
    fleet = MaskedFleet(tmp_path, 7, federation={"rounds": 1})
    fleet.absent = {0}
    [line] = fleet.run().metrics
    assert sorted(site for group in groups_of(fleet) for site in group) == [1, 2, 3, 4, 5, 6]
    assert line["clients"] == [1, 2, 3, 4, 5, 6]


def test_after_a_revocation_the_rest_go_on_only_if_that_is_allowed(tmp_path):
    fleet = MaskedFleet(tmp_path, 4)
    with pytest.raises(fedrac.RunFailed, match=r"site 3 is revoked.*fedrac revoke DIR 3"):
        fleet.run(lambda _: fleet.revoked.add(3))
    assert set(fleet.opened) == {(0, 1, 2, 3)}
    ledger_of(fleet).release(3)
    lines = fleet.run().metrics
    assert [line["clients"] for line in lines] == [[0, 1, 2, 3], [0, 1, 2], [0, 1, 2]]
    assert "without a revoked site" in privacy_in_words(fleet.config, lines)[-1]


def test_a_served_run_does_not_draw_new_groups_for_lost_ones(tmp_path):
    fleet = MaskedFleet(tmp_path, 7)
    fleet.run()
    (tmp_path / "secret/groups.json").unlink()
    with pytest.raises(fedrac.BadInput, match=r"groups\.json is missing"):
        fleet.run()


def test_a_round_without_a_whole_group_is_skipped_but_not_for_ever(tmp_path):
    fleet = MaskedFleet(tmp_path, 5, federation={"rounds": 9, "exchanges": 2})
    crashes = {2, 4, 5, 6}

    def fault(task):
        is_due = (task.kind, task.client) == ("train", 1) and task.round in crashes
        return Failure(1, "it crashed") if is_due else None

    fleet.fault = fault
    with pytest.raises(fedrac.RunFailed, match=r"round 6: no group .* Client 1: it crashed"):
        fleet.run()
    assert [len(line["clients"]) for line in read_metrics(tmp_path)] == [5, 0, 5, 0, 0]
    crashes.clear()
    assert len(fleet.run().metrics) == 9


def test_a_run_that_never_summed_an_update_fails(tmp_path):
    fleet = MaskedFleet(tmp_path, 3, federation={"rounds": 2})
    fleet.fault = lambda t: Failure(0, "no") if (t.kind, t.client) == ("train", 0) else None
    with pytest.raises(fedrac.RunFailed, match="round 2: no group stayed whole"):
        fleet.run()


def coordinator_of(fleet):
    config, clients = resolve(fleet.config)
    coordinator = coordinator_for(
        config, clients, fleet, open_privacy_state(fleet.folder, config, False)
    )
    return coordinator, initial_state(coordinator.send)


@pytest.mark.parametrize("is_outage", [False, True])
def test_an_evaluation_says_who_failed_who_sat_out_and_how_episodes_ended(is_outage, tmp_path):
    fleet = MaskedFleet(tmp_path, 6)
    fleet.fault = lambda t: Failure(0, "gone", absent=is_outage) if t.client == 0 else None
    coordinator, state = coordinator_of(fleet)
    [total], failures = first = coordinator.evaluate(state)
    ours, others = sorted(groups_of(fleet))
    assert total.summed == others and [failure.client for failure in failures] == list(ours)
    assert [(each.code == FailureCode.EXCUSED, each.absent) for each in failures] == [
        (False, is_outage),
        (True, is_outage),
        (True, is_outage),
    ]
    assert total.metrics["return"] == pytest.approx(np.mean(others) / 10)
    assert total.metrics["early_terminations"] == pytest.approx(np.mean(np.array(others) % 2))
    fleet.fault = lambda task: pytest.fail("a stored sum is asked for again")
    assert coordinator.evaluate(state) == first


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_change_no_sum(unit, tmp_path):
    def answer(task):
        report = report_of(task, task.client)
        parts = report.statistics.observations, report.statistics.returns
        scaled = (replace(m, mean=m.mean * unit, variance=m.variance * unit**2) for m in parts)
        metrics = report.metrics | {"return": task.client * unit}
        return replace(report, statistics=type(report.statistics)(*scaled), metrics=metrics)

    fleet = MaskedFleet(tmp_path, 3)
    fleet.answer = answer
    run = fleet.run()
    assert json.loads((tmp_path / "best.json").read_text())["summed"] == [0, 1, 2]
    assert run.mean_return == pytest.approx(unit, rel=1e-12, abs=0)
    coordinator, state = coordinator_of(fleet)
    seen = coordinator.aggregation.calibrate(coordinator.send, state).statistics.observations
    np.testing.assert_allclose([seen.mean / unit, seen.variance / unit**2], [[1, 1], [5 / 3] * 2])
