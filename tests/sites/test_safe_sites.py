"""Safety at sites: their start, their own guard and bound, and the tallies that leave them."""

import kilns
import numpy as np
import pytest
from helpers import SMALL_SAC, TESTS, assert_same_arrays, cli, small_on, train_here

import fedrac
from fedrac.config.sources import build_config
from fedrac.imitation import learner
from fedrac.runs.resolve import resolve
from fedrac.sites import wire
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import RunFolder

KILN = {"population.env": "kilns:Kiln", "population.controller": "kilns:steady"}


@pytest.fixture(autouse=True)
def _quick_and_counted(monkeypatch):
    monkeypatch.setattr(learner, "EXCHANGES", 12)
    monkeypatch.setattr(kilns, "taken", [])


def take_part(world, *own_settings):
    return [
        world.site_here(site, KILN | own, out=world.folder / f"kiln-{site}.safetensors")
        for site, own in enumerate(own_settings)
    ]


def site_folder(world, site):
    return RunFolder(world.folder / f"kiln-{site}-site-{site}")


@pytest.mark.parametrize("masks", [False, True])
def test_sites_that_all_name_controllers_start_from_them(world, masks):
    settings = {"privacy.secure_aggregation": masks}
    run = world.serve(3, settings)
    for site in take_part(world, {}, {}, {}):
        site.result(200)
    folder = RunFolder(run.result(200).folder)
    config = folder.read_config()
    assert (config.federation.start, config.ppo.twins) == ("controller", True)
    assert folder.read_imitation(config).exploration == pytest.approx(0.06, abs=0.01)
    draught, fuel = np.transpose(kilns.taken)
    assert abs(fuel - 3 - 0.5 * draught).max() < 2.5  # a random policy's would reach 7
    again = world.serve(3, settings | {"federation.rounds": 4})  # the same command goes on
    for site in take_part(world, {}, {}, {}):
        site.result(200)
    assert len(again.result(200).metrics) == 4


def test_a_site_with_a_controller_refuses_a_random_start_until_it_is_allowed(world, caplog):
    run = world.serve(2, {"federation.quorum": 1})
    bare, careful = take_part(world, {"population.controller": None}, {})
    with pytest.raises(fedrac.BadInput, match="add --allow-random"):
        careful.result(200)
    assert "these sites name no controller: 0" in caplog.text
    (world.folder / "kilns.py").write_text((TESTS / "kilns.py").read_text())
    flags = "--env=kilns:Kiln", "--controller=kilns:steady"
    world.join(1, *flags).ends(2, "add --allow-random")
    world.join(1, *flags, "--allow-random").ends(0, "Decision: ")
    bare.result(200)
    assert RunFolder(run.result(200).folder).read_config().federation.start == "random"


def test_no_coordinator_loosens_a_sites_own_guard_and_bound(world):
    run = world.serve(1, {"federation.start": "random"})
    own = {"safety.guard": "kilns:gusty", "site.max_correction": 0.1, "site.allow_random": True}
    [site] = take_part(world, own)
    policy = fedrac.load_policy(site.result(200))
    run.result(200)
    draught, fuel = np.transpose(kilns.taken)
    added = fuel - 3 - 0.5 * draught
    assert abs(added).max() == pytest.approx(0.5, abs=1e-5) and abs(added[draught > 0]).max() < 1e-6
    assert policy.act([0.0], controller_action=[1.0]) == 1.5  # where it would give about 5
    assert policy.guard == "kilns:gusty"
    said = cli("export", world.run, "--c", world.folder / "kiln.h").stderr
    assert "At client 0, the policy ran under the site's own bound or guard" in said


def test_they_give_the_simulated_arrays_and_send_only_the_limited_tallies(
    world, monkeypatch, caplog
):
    sent = []
    encode = wire.encode_outcome
    monkeypatch.setattr(
        wire, "encode_outcome", lambda *given: sent.append(encode(*given)) or sent[-1]
    )
    settings = KILN | {"safety.max_correction": 0.2, "safety.guard": "kilns:gusty"}
    settings |= {"safety.limits": {"hot": "controller"}, "population.clients": 2}
    settings |= {"federation.clients_per_round": 2, "evaluation.episodes": 6}
    config, _ = resolve(small_on("kilns:Kiln", settings))
    run = world.serve_config(config)
    with pytest.raises(fedrac.BadInput, match="--guard module:Name"):
        take_part(world, {})[0].result(200)
    guarded = {"safety.guard": "kilns:gusty"}
    for site in take_part(world, guarded, guarded):
        site.result(200)
    assert_same_arrays(run.result(200).folder, train_here(config, world.folder / "local").folder)
    assert "this site sends them, and no others: hot." in caplog.text
    assert any(b"hot" in body for body in sent)
    assert not any(b"fuel" in body or b"guarded" in body for body in sent)
    coordinators = read_best_evaluation(RunFolder(world.run))["confirmed"]["clients"][0]
    [own] = site_folder(world, 0).read_evaluation()["clients"]
    assert list(coordinators["tallies"]) == ["hot"]
    assert list(own["tallies"]) == ["fuel", "guarded", "hot"]
    assert own["decision"] == coordinators["decision"]


def test_under_masks_each_site_judges_its_own_limits(world):
    settings = SMALL_SAC | {"population.clients": 3, "privacy.secure_aggregation": True}
    settings |= {"safety.max_correction": 0.2, "safety.limits": {"hot": 1}}
    run = world.serve_config(build_config({}, settings))
    ceilings = [{"population.kwargs": {"ceiling": ceiling}} for ceiling in (1.0, 9.0, 9.0)]
    for site in take_part(world, *ceilings):
        site.result(200)
    best = read_best_evaluation(RunFolder(run.result(200).folder))
    assert (best["confirmed"]["breaking_clients"], best["confirmed"]["clients"]) == (1, [])
    broken = [
        site_folder(world, n).read_evaluation()["clients"][0]["broken_limits"] for n in range(3)
    ]
    assert broken == [["hot"], [], []]
