"""A site supplies its own context."""

from helpers import assert_same_arrays, small, train_here

from fedrac.runs.resolve import resolve


def test_sites_that_are_told_their_context_give_the_simulated_arrays(world):
    settings = {"population.clients": 2, "federation.clients_per_round": 2}
    config, clients = resolve(small(settings | {"population.context": ["shift"]}))
    run, env = world.serve_config(config), f"--env={config.population.env}"
    world.join(0, env).ends(2, "Add --kwarg shift=VALUE or")
    (world.folder / "fixed.py").write_text(
        "from fedrac.envs.mountain_car import ShiftedMountainCar as Car\n"
        f"def make(shift={clients[1]['shift']!r}): return Car(shift)"
    )
    sites = [
        world.join(0, "--env=fixed:make", f"--kwarg=shift={clients[0]['shift']!r}"),
        world.join(1, "--env=fixed:make", f"--context=shift={clients[1]['shift']!r}"),
    ]
    local = train_here(config, world.folder / "local")
    for site in sites:
        site.ends(0, "The policy is told shift=")
    assert_same_arrays(run.result().folder, local.folder)
    world.fedrac("evaluate", world.folder / "2-site-1").ends()  # it has kept its --context
