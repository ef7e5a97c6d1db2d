"""Measure fedrac beside its peers and the floor, and print the tables of docs/performance.md.

Run it with `make bench`, on Linux, with nothing else running.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from timing import CORES, HERE, Program, fedrac, take_turns

from fedrac.config import load_config
from fedrac.core.runtime import XLA_FLAGS

CARS = "mountain-cars"
TURNS = {CARS: 60, "hoppers": 6, "half-cheetahs": 8, "hong-kong": 12}
FLOOR_TARGETS = {
    CARS: "aim 1.5",
    "hoppers": "≤ 1.4",
    "half-cheetahs": "≤ 1.7",
    "hong-kong": "≤ 1.5",
}
BATCHINGS = ("vmap", "map", "loop")


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compare(what, times, target=""):
    """A row with two labelled times, and the first over the second."""
    first, second = times.values()
    shown = ", ".join(f"{label} {time:.3g} s" for label, time in times.items())
    row(what, shown, f"{first / second:.2f}", target)


def presets(options):
    """Each preset that can run here, with the settings that it needs."""
    maps = {"hong-kong": [f"population.maps={options.maps.resolve()}"]} if options.maps else {}
    return {preset: [] for preset in TURNS if preset != "hong-kong"} | maps


def steady(preset, rounds, *settings, cores=1):
    return fedrac(
        preset, "evaluation.every=0", f"federation.rounds={rounds}", *settings, cores=cores
    )


def floors(options):
    columns = "Round", "Floor", "Ratio", "Target", "Ratio to the tuned floor"
    header("One core", *columns, "Rollouts (simulator)", "Fitting (products)", "Rest")
    peaks = []
    for preset, settings in presets(options).items():
        rounds = TURNS[preset] + 1
        floor = Program(sys.executable, HERE / "floor.py", preset, rounds, *settings)
        ours, _ = take_turns([steady(preset, rounds, *settings), floor], TURNS[preset])
        records = floor.records[1:]
        part = {name: fmean(record[name] for record in records) for name in records[0]}
        peaks.append(max(record["peak"] for record in records))
        products, fitting = part["flops"] / peaks[-1], part["actor"] + part["critic"]
        row(
            preset,
            f"{ours:.3f} s",
            f"{part['simulator'] + products:.3f} s",
            f"{ours / (part['simulator'] + products):.2f}",
            FLOOR_TARGETS[preset],
            f"{ours / (part['tuned simulator'] + products):.2f}",
            f"{part['rollouts']:.3f} ({part['tuned simulator']:.3f})",
            f"{fitting:.3f} ({products:.3f})",
            f"{part['whole'] - part['rollouts'] - fitting:.3f}",
        )
    print(f"\nThe core's peak: {max(peaks) / 1e9:.0f} GFLOP/s in float32.")


def against_rejax(options):
    """Only rejax's best batching is shown: as it comes, and then with our flags for XLA."""
    turns, warm_up = TURNS[CARS], 3
    kinds = {"rejax": "", "rejax with fedrac's XLA flags": " ".join(XLA_FLAGS)}
    command = options.peers, HERE / "peers/rejax_loop.py"
    rivals = {
        (kind, way): Program(*command, way, turns + warm_up, variables={"XLA_FLAGS": flags})
        for kind, flags in kinds.items()
        for way in BATCHINGS
    }
    ours, *theirs = take_turns([steady(CARS, turns + warm_up), *rivals.values()], turns, warm_up)
    times = dict(zip(rivals, theirs, strict=True))
    for kind, target in zip(kinds, ("≥ 1.25", ""), strict=True):
        time, way = min((times[kind, way], way) for way in BATCHINGS)
        compare(f"{CARS}, a round", {f"{kind} ({way})": time, "fedrac": ours}, target)


def peers(options):
    header("Against peers, one core", "Measured", "Ratio", "Target")
    against_rejax(options)
    for preset, turns in ((CARS, 3), ("hoppers", 1), ("half-cheetahs", 1)):
        sb3 = Program(options.peers, HERE / "peers/sb3_loop.py", preset, turns + 1)
        ours = steady(preset, turns + 1)
        times = dict(zip(("SB3", "fedrac"), take_turns([sb3, ours], turns), strict=True))
        compare(f"{preset}, a round", times, "≥ 30" if preset == CARS else "")
        if preset == CARS:
            launches = {"SB3": sb3.seconds[0], "fedrac": ours.seconds[0]}
            compare(f"{preset}, from launch to the end of round 1", launches, "≥ 3")


def scaling(_options):
    header("Scaling", "Measured", "Ratio", "Target")
    for preset in (CARS, "hoppers") if len(CORES) > 1 else ():
        turns = 2 * TURNS[preset]
        one, two = take_turns([steady(preset, turns + 2, cores=n) for n in (1, 2)], turns, 2)
        compare(f"{preset}, a round", {"one core": one, "two": two}, "≥ 1.7")

    scaffold = "federation.strategy=scaffold"
    crowds = [steady(CARS, 101, scaffold, f"population.clients={n}") for n in (60, 600, 6000)]
    few, *many = take_turns(crowds, 100)
    for clients, time in zip(("600", "6,000"), many, strict=True):
        compare("SCAFFOLD, a round", {f"{clients} cars": time, "60": few}, "≤ 1.5")
    long, short = take_turns([steady(CARS, 11, f"ppo.steps={n}") for n in (20480, 2048)], 10)
    compare("Ten times the steps, a round", {"20,480": long, "2,048": short}, "≤ 11")

    with steady(CARS, 500) as long, steady(CARS, 50) as short:
        for _ in range(49):
            long.run(10)
            short.run()
        long.run(9)
        memory = f"500 rounds {long.megabytes():.0f} MB, 50 rounds {short.megabytes():.0f} MB"
    times = {"500": sum(long.seconds), "50": sum(short.seconds)}
    compare("Ten times the rounds, from launch", times, "≤ 11")
    row("Memory over rounds", memory, "", "flat")
    with fedrac(CARS, "population.clients=6000", scaffold, cores=2) as crowd:
        crowd.run(load_config(CARS).federation.rounds - 1)
        memory = f"{crowd.megabytes():.0f} MB on two cores"
    row("6,000 cars under SCAFFOLD, with evaluation", memory, "", "< 2 GB")


def evaluations(options):
    header("A whole preset, two cores", "Rounds", "Time", "Evaluation's share", "Target")
    for preset, settings in (presets(options) | {"mountain-cars-600": []}).items():
        rounds = load_config(preset).federation.rounds
        with fedrac(preset, *settings, cores=2) as run:
            run.run(rounds - 1)
        share = sum(record.get("eval_seconds", 0) for record in run.records) / run.whole
        row(preset, str(rounds), f"{run.whole:.0f} s", f"{share:.0%}", "≤ 25%")


def main():
    parts = {part.__name__: part for part in (floors, peers, scaling, evaluations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, default=".venv-peers/bin/python", help="the peers' Python"
    )
    parser.add_argument("--maps", type=Path, help="a folder of street maps, to include Hong Kong")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
