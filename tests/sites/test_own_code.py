"""A user's own parts on real sites, and what a site from an earlier release is told."""

from helpers import assert_same_arrays, small, train_here

import fedrac
from fedrac.runs.resolve import resolve

PARTS = """
import fedrac

class Shrunk(fedrac.Loss):
    def critic(self, batch):
        return super().critic(batch) + self.options["weight"] * (batch.values**2).mean()

class Halved(fedrac.Transform):
    def change(self, change):
        return change / 2
"""
ONE_ROUND = {"population.clients": 1, "federation.clients_per_round": 1, "federation.rounds": 1}


class Demanding(fedrac.FedAvg):
    def local_settings(self, client, memory):
        return {"epochs": 101} if client == 1 else {}


def test_a_site_names_its_own_loss_and_transform(world):
    (world.folder / "site_parts.py").write_text(PARTS)
    code = {"ppo.loss": "site_parts:Shrunk", "federation.transform": "site_parts:Halved"}
    settings = ONE_ROUND | code | {"federation.options.weight": 3, "import_path": str(world.folder)}
    config, [params] = resolve(small(settings))
    run = world.serve_config(config)
    own = f"--env={config.population.env}", f"--kwarg=shift={params['shift']!r}"
    world.join(0, *own, "--loss=site_parts:Shrunk").ends(2, "add: --transform module:Name")
    world.join(0, *own, "--loss=site_parts:Shrunk", "--transform=site_parts:Halved").ends()
    assert_same_arrays(run.result(200).folder, train_here(config, world.folder / "local").folder)


def test_a_strategys_local_settings_are_held_to_a_sites_limits(world):
    settings = {"federation.strategy": Demanding, "federation.rounds": 1, "sites.deadline": 2}
    run = world.serve(2, settings)
    modest, overtaxed = world.light_site(0), world.light_site(1)
    overtaxed.ends(1, "ppo.epochs = 101, and this site's limit is 100")
    modest.ends()
    assert run.result(200).metrics[0]["clients"] == [0]


def test_a_site_names_its_own_wrappers_and_its_policy_records_them(world):
    stack = {"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 2}
    config, [params] = resolve(small(ONE_ROUND | {"population.wrappers": [stack]}))
    run = world.serve_config(config)
    (world.folder / "mine.py").write_text("from gymnasium.wrappers import FrameStackObservation")
    own = f"--env={config.population.env}", f"--kwarg=shift={params['shift']!r}"
    mine = '--wrapper={name="mine:FrameStackObservation", stack_size=2}'
    world.join(0, *own, mine, "--out=own.safetensors").ends()
    assert_same_arrays(run.result(200).folder, train_here(config, world.folder / "local").folder)
    recorded = fedrac.load_policy(world.folder / "own.safetensors").wrappers
    assert recorded == [stack | {"name": "mine:FrameStackObservation"}]
