"""How a served run ends: its last verdict, its best policy, and who has the final one."""

import json

import pytest
from helpers import TESTS, wait_for

import fedrac
from fedrac.evaluation.scorer import Scorer
from fedrac.sites import roster
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import RunFolder

SEASONAL = """
import pathlib, tanks

class Seasonal(tanks.Tank):
    def error(self, action):
        return 3.0 if pathlib.Path("winter").exists() else 1.0
"""


def test_an_early_stop_compares_with_what_the_controllers_earn_by_then(world):
    def after_round(line):
        if line["round"] == 1:
            (world.folder / "winter").touch()
            sites[1].terminate()
            sites[1].wait()
            sites[1] = world.join(1, env)  # now without a controller
            sites[1].says("Joined")

    (world.folder / "tanks.py").write_text((TESTS / "tanks.py").read_text())
    (world.folder / "seasonal.py").write_text(SEASONAL)
    settings = {"federation.rounds": 9, "evaluation.every": 1, "evaluation.patience": 1}
    settings["federation.start"] = "random"
    env, run = "--env=seasonal:Seasonal", world.serve(2, settings, after_round)
    options = [env, "--controller=tanks:idle", "--allow-random"]
    sites = [world.join(site, *options) for site in range(2)]
    folder = RunFolder(run.result(200).folder)
    evaluation = folder.read_evaluation()
    assert (evaluation["round"], evaluation["mean_return"]) == (2, -90)
    verdict = read_best_evaluation(folder)["confirmed"]
    assert [client["references"] for client in verdict["clients"]] == [{"controller": -90}, {}]


def test_resuming_a_run_that_stopped_early_waits_only_for_the_straggler(world, advance, caplog):
    def after_round(line):
        if line["round"] == 2:
            sites[2].kill()

    settings = {"federation.rounds": 9, "evaluation.every": 1, "evaluation.patience": 1}
    run = world.serve(3, settings | {"sites.deadline": 4}, after_round)
    sites = [world.light_site(site) for site in range(3)]
    assert len(world.give_up_on_the_rest(run, advance, 2).metrics) == 2
    assert world.status() == ["finished", "finished", "away"]

    caplog.clear()
    straggler = world.light_site(2)
    fedrac.resume(world.run)
    straggler.ends()
    assert world.status() == 3 * ["finished"] and "not fetched" not in caplog.text


def test_a_stop_before_the_best_policy_is_confirmed_loses_nothing(world):
    (world.folder / "tanks.py").write_text((TESTS / "tanks.py").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scorer, "confirm_best", lambda _: 1 / 0)
        run, site = world.serve(1, {"federation.rounds": 1}), world.join(0, "--env=tanks:Tank")
        assert isinstance(run.exception(200), ZeroDivisionError)
    fedrac.resume(world.run)
    site.ends()
    assert json.loads((world.run / "best.json").read_text())["confirmed"]["mean_return"] < 0


def test_a_wrong_first_site_stands_in_no_ones_way_once_it_is_revoked(world):
    run = world.serve(2, {"federation.rounds": 1})
    world.light_site(0, "0=spaces")
    wait_for(lambda: world.status()[0] == "connected")
    world.light_site(1).ends(1, "The first site to join set them")
    roster.revoke(world.run, 0)
    world.light_site(1).ends()
    assert run.result(200).policy.spaces.observation_size == 2
