"""Measure fedrac beside its peers and the floor, and print the figures of docs/results.md.

Run it with `make bench`, on Linux, with nothing else running.
"""

import argparse
import math
import sys
from itertools import product
from pathlib import Path
from statistics import fmean, median

from timing import CORES, HERE, Program, fedrac, take_turns

from fedrac.config import load_config
from fedrac.core.runtime import XLA_FLAGS

CARS, PENDULUMS = "mountain-cars", HERE / "pendulums.toml"
CAR = "fedrac.envs.mountain_car:ShiftedMountainCar"
EIGHT = "population.envs_per_client=8"
# On the peers' terms: a compiled Pendulum, and PPO's clipped ratio under Adam.
IN_JAX = "population.env=gymnax.environments.classic_control.pendulum:Pendulum"
CLIPPED = "ppo.objective=clip"
BATCHINGS = ("vmap", "map", "loop")
GOALS = {"pendulum": ("Pendulum-v1", -250, 10), "half-cheetah": ("HalfCheetah-v5", 2000, 3)}
MOST_EVALUATIONS = 150  # on the way to a goal


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compare(what, times):
    """A row with two labelled times, and the first over the second."""
    first, second = times.values()
    shown = ", ".join(f"{label} {time:.3g} s" for label, time in times.items())
    row(what, shown, f"{first / second:.2f}")


def hong_kong(options):
    return ["hong-kong", f"population.maps={options.maps.resolve()}"]


def steady(source, rounds, *settings, cores=1):
    return fedrac(
        source, "evaluation.every=0", f"federation.rounds={rounds}", *settings, cores=cores
    )


def floors(options):
    columns = "Round", "Floor", "Ratio", "Rollouts (simulator)", "Fitting (products)"
    header("One core", *columns, "Rest")
    cases = [
        ("Pendulum-v1, 8 copies", [PENDULUMS, EIGHT], 30),
        ("Pendulum-v1, 1 copy", [PENDULUMS], 15),
        (CARS, [CARS], 40),
        ("hoppers", ["hoppers"], 5),
        ("half-cheetahs", ["half-cheetahs"], 10),
        *([("hong-kong", hong_kong(options), 12)] if options.maps else []),
    ]
    peaks = []
    for name, (source, *settings), turns in cases:
        floor = Program(sys.executable, HERE / "floor.py", source, turns + 1, *settings)
        ours, _ = take_turns([steady(source, turns + 1, *settings), floor], turns)
        records = floor.records[1:]
        part = {name: fmean(record[name] for record in records) for name in records[0]}
        peaks.append(max(record["peak"] for record in records))
        products, fitting = part["flops"] / peaks[-1], part["actor"] + part["critic"]
        row(
            name,
            f"{ours:.3f} s",
            f"{part['simulator'] + products:.3f} s",
            f"{ours / (part['simulator'] + products):.2f}",
            f"{part['rollouts']:.3f} ({part['simulator']:.3f})",
            f"{fitting:.3f} ({products:.3f})",
            f"{part['whole'] - part['rollouts'] - fitting:.3f}",
        )
    print(f"\nThe core's peak: {max(peaks) / 1e9:.0f} GFLOP/s in float32.")


def compiled_peers(options):
    """Only rejax's best is shown: of its batchings, with and without our flags for XLA."""
    header("Against compiled peers, a round on one core", "Measured", "Ratio")
    turns, rounds, peers = 40, 43, HERE / "peers"
    for name, task, copies, (source, *settings) in (
        ("Pendulum in JAX, 8 copies", "pendulum", 8, [PENDULUMS, IN_JAX, CLIPPED, EIGHT]),
        (CARS, "cars", 1, [CARS]),
    ):
        rivals = {"fedrac": steady(source, rounds, *settings)}
        if task == "pendulum":
            rivals["RLtools"] = Program(options.peers, peers / "rltools_loop.py", rounds, copies)
        for way, flags in product(BATCHINGS, ("", " ".join(XLA_FLAGS))):
            command = options.peers, peers / "rejax_loop.py", task, way, copies, rounds
            label = f"rejax ({way}{', our flags' * bool(flags)})"
            rivals[label] = Program(*command, variables={"XLA_FLAGS": flags})
        times = dict(zip(rivals, take_turns(rivals.values(), turns, rounds - turns), strict=True))
        best = min((label for label in times if label.startswith("rejax")), key=times.get)
        for label in sorted({best, "RLtools"} & times.keys()):
            compare(name, {label: times[label], "fedrac": times["fedrac"]})


def sb3(options):
    header("Against Stable-Baselines3, one core", "Measured", "Ratio")
    for name, task, copies, (source, *settings) in (
        ("Pendulum-v1, 1 copy, a round", "pendulum", 1, [PENDULUMS]),
        ("Pendulum-v1, 8 copies, a round", "pendulum", 8, [PENDULUMS, EIGHT]),
        (f"{CARS}, a round", CARS, 1, [CARS]),
    ):
        theirs = Program(options.peers, HERE / "peers/sb3_loop.py", task, 3, copies)
        ours = steady(source, 3, *settings)
        times = dict(zip(("SB3", "fedrac"), take_turns([theirs, ours], 2), strict=True))
        compare(name, times)
    launches = {"SB3": theirs.seconds[0], "fedrac": ours.seconds[0]}
    compare(f"{CARS}, from launch to the end of round 1", launches)


def launches(options):
    if not options.earlier:
        return
    header("Against an earlier fedrac, on one core", "Measured", "Ratio")
    sources = {"now": {}, "earlier": {"PYTHONPATH": str(options.earlier.resolve())}}
    seconds = {name: [] for name in sources}
    for _ in range(8):  # the first of each fills its caches
        for name, variables in sources.items():
            run = steady(CARS, 2)
            run.variables, run.may_finish = variables, False
            with run:
                seconds[name].append(run.seconds[0])
    times = {name: median(each[1:]) for name, each in seconds.items()}
    compare(f"{CARS}, from launch to the end of round 1", times)


def memory(options):
    header("With 64 units of memory, a round on one core", "Measured", "Ratio")
    for name, env in (("Pendulum-v1", "Pendulum-v1"), ("The compiled cars", CAR)):
        task = HERE / "stock.toml", 12, f"population.env={env}"
        rivals = {"memory": steady(*task, "network.memory=64"), "perceptron": steady(*task)}
        compare(name, dict(zip(rivals, take_turns(rivals.values(), 10, 2), strict=True)))
    theirs = Program(options.peers, HERE / "peers/recurrent_loop.py", 4)
    ours = steady(HERE / "stock.toml", 4, "population.env=Pendulum-v1", "network.memory=64")
    times = take_turns([theirs, ours], 2, 2)
    compare("Pendulum-v1", dict(zip(("RecurrentPPO", "fedrac"), times, strict=True)))


def sac(options):
    header("400 of SAC's updates on one core", "Measured", "Ratio")
    for name, library, turns in (("SBX", "sbx", 20), ("Stable-Baselines3", "sb3", 4)):
        theirs = Program(options.peers, HERE / "peers/sac_loop.py", library, turns + 2)
        ours = Program(sys.executable, HERE / "sac_loop.py", turns + 2)
        times = take_turns([theirs, ours], turns, 2)
        compare("Half Cheetah", dict(zip((name, "fedrac"), times, strict=True)))


def seconds_to(goal, program):
    """From launch to the end of the first evaluation that reaches it."""
    program.may_finish = False
    with program:
        while program.records[-1].get("eval_return", -math.inf) < goal:
            if sum("eval_return" in record for record in program.records) == MOST_EVALUATIONS:
                return math.inf
            program.run()
    return sum(program.seconds)


def spelled(seconds):
    return f"{seconds:.1f} s" if seconds < math.inf else "not reached"


def goals(options):
    header("From launch to a result, one core", "SB3, by seed", "fedrac", "Ratio of the medians")
    for task, (env, goal, episodes) in GOALS.items():
        settings = [f"population.env={env}", f"evaluation.episodes={math.ceil(episodes / 6)}"]
        settings += ["population.envs_per_client=5"] if task == "pendulum" else []
        times = [], []
        for seed in range(options.seeds):
            theirs = Program(options.peers, HERE / "peers/sb3_goal.py", task, seed)
            ours = fedrac(HERE / "stock.toml", *settings, f"seed={seed}")
            for found, program in zip(times, (theirs, ours), strict=True):
                found.append(seconds_to(goal, program))
        shown = (", ".join(map(spelled, found)) for found in times)
        theirs, ours = map(median, times)
        ratio = f"{theirs / ours:.1f}" if max(theirs, ours) < math.inf else ""
        row(f"{goal:,}".replace("-", "−") + f" on {env}", *shown, ratio)


def workers(_options):
    header("Local workers, a round on two cores", "Measured", "Ratio")
    for name, source, turns in (
        ("Pendulum-v1", PENDULUMS, 20),
        (CARS, CARS, 30),
        ("half-cheetahs", "half-cheetahs", 12),
        ("hoppers", "hoppers", 5),
    ):
        runs = [steady(source, turns + 2, f"federation.exchanges={n}", cores=2) for n in (32, 1)]
        many, one = take_turns(runs, turns, 2)
        compare(name, {"32 exchanges": many, "one": one})
    waits = "population.env=waiting:Waiting", "ppo.steps=512"
    runs = [steady(PENDULUMS, 3, *waits, *given, cores=2) for given in (["workers=1"], [])]
    in_turn, together = take_turns(runs, 2)
    times = {"one client at a time": in_turn, "by default": together}
    compare("512 steps that each wait 5 ms", times)


def scaling(_options):
    header("Scaling", "Measured", "Ratio")
    for preset, turns in ((CARS, 80), ("hoppers", 6)) if len(CORES) > 1 else ():
        one, two = take_turns([steady(preset, turns + 2, cores=n) for n in (1, 2)], turns, 2)
        compare(f"{preset}, a round", {"one core": one, "two": two})

    scaffold = "federation.strategy=scaffold"
    crowds = [steady(CARS, 101, scaffold, f"population.clients={n}") for n in (60, 600, 6000)]
    few, *many = take_turns(crowds, 100)
    for clients, time in zip(("600", "6,000"), many, strict=True):
        compare("SCAFFOLD, a round", {f"{clients} cars": time, "60": few})
    long, short = take_turns([steady(CARS, 11, f"ppo.steps={n}") for n in (20480, 2048)], 10)
    compare("Ten times the steps, a round", {"20,480": long, "2,048": short})

    with steady(CARS, 500) as long, steady(CARS, 50) as short:
        for _ in range(49):
            long.run(10)
            short.run()
        long.run(9)
        memory = f"500 rounds {long.megabytes():.0f} MB, 50 rounds {short.megabytes():.0f} MB"
    times = {"500": sum(long.seconds), "50": sum(short.seconds)}
    compare("Ten times the rounds, from launch", times)
    row("Memory over rounds", memory, "")
    with fedrac(CARS, "population.clients=6000", scaffold, cores=2) as crowd:
        crowd.run(load_config(CARS).federation.rounds - 1)
        memory = f"{crowd.megabytes():.0f} MB on two cores"
    row("6,000 cars under SCAFFOLD, with evaluation", memory, "")


def evaluations(options):
    header("A whole preset, two cores", "Rounds", "Time", "Evaluation's share")
    presets = [[CARS], ["mountain-cars-600"], ["hoppers"], ["half-cheetahs"]]
    for preset, *settings in presets + ([hong_kong(options)] if options.maps else []):
        rounds = load_config(preset).federation.rounds
        with fedrac(preset, *settings, cores=2) as run:
            run.run(rounds - 1)
        share = sum(record.get("eval_seconds", 0) for record in run.records) / run.whole
        row(preset, str(rounds), f"{run.whole:.0f} s", f"{share:.0%}")


def main():
    parts = [floors, compiled_peers, sb3, launches, memory, sac, goals]
    parts += [workers, scaling, evaluations]
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, default=".venv-peers/bin/python", help="the peers' Python"
    )
    parser.add_argument("--maps", type=Path, help="a folder of street maps, to include Hong Kong")
    parser.add_argument("--earlier", type=Path, help="the src folder of another fedrac")
    parser.add_argument("--seeds", type=int, default=3, help="for each goal")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
