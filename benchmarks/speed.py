"""Measure fedrac beside its peers and the floor, and print the tables of docs/performance.md.

Run it with `make bench`, on Linux, with nothing else running. Rivals take turns, and each
figure is the best of its repeats, since a busy neighbour can only slow a measurement down.
"""

import argparse
from pathlib import Path

from timing import CORES, HERE, fedrac, floor, timed

from fedrac.runtime import XLA_FLAGS

NO_EVALUATION = "evaluation.every=0"
ROUNDS = {"mountain-cars": 40, "hoppers": 4, "half-cheetahs": 5, "hong-kong": 13}
FLOOR_TARGETS = {
    "mountain-cars": "aim 1.5",
    "hoppers": "≤ 1.4",
    "half-cheetahs": "≤ 1.7",
    "hong-kong": "≤ 1.5",
}


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def best(repeats, *rivals):
    turns = [[rival() for rival in rivals] for _ in range(repeats)]
    return [min(times) for times in zip(*turns, strict=True)]


def settings_for(preset, options):
    return [f"population.maps={options.maps.resolve()}"] if preset == "hong-kong" else []


def presets(options):
    return [preset for preset in ROUNDS if preset != "hong-kong" or options.maps]


def steady(preset, *settings, cores=1, rounds=None):
    rounds = f"federation.rounds={rounds or ROUNDS[preset]}"
    return lambda: fedrac(preset, NO_EVALUATION, rounds, *settings, cores=cores).round()


def compare(what, labels, times, target, invert=False):
    ratio = times[1] / times[0] if invert else times[0] / times[1]
    shown = ", ".join(f"{label} {time:.3g} s" for label, time in zip(labels, times, strict=True))
    row(what, shown, f"{ratio:.2f}", target)


def floors(options):
    header(
        "One core",
        "Round",
        "Floor",
        "Ratio",
        "Target",
        "Ratio, tuned floor",
        "Rollouts (bare simulator)",
        "Fitting (bare products)",
        "Rest",
    )
    peaks = []
    for preset in presets(options):
        settings, ours, parts = settings_for(preset, options), [], []
        for _ in range(options.repeats):
            ours.append(steady(preset, *settings)())
            parts.append(floor(preset, *settings, f"federation.rounds={ROUNDS[preset]}"))
        peaks += [part["peak"] for part in parts]
        simulator, tuned, products = (
            min(part[name] for part in parts)
            for name in ("simulator", "tuned simulator", "products")
        )
        part = min(parts, key=lambda part: part["whole"])
        fitting = part["actor"] + part["critic"]
        row(
            preset,
            f"{min(ours):.3f} s",
            f"{simulator + products:.3f} s",
            f"{min(ours) / (simulator + products):.2f}",
            FLOOR_TARGETS[preset],
            f"{min(ours) / (tuned + products):.2f}",
            f"{part['rollouts']:.3f} ({tuned:.3f})",
            f"{fitting:.3f} ({products:.3f})",
            f"{part['whole'] - part['rollouts'] - fitting:.3f}",
        )
    print(f"\nThe core's peak: {max(peaks) / 1e9:.0f} GFLOP/s in float32.")


def peers(options):
    def sb3(preset, rounds):
        return timed([options.peers, HERE / "peers/sb3_loop.py", preset, rounds])

    def rejax(batching, flags):
        command = [options.peers, HERE / "peers/rejax_loop.py", batching, 14]
        return lambda: timed(command, variables={"XLA_FLAGS": flags}).round(warm_up=3)

    header("Against peers, one core", "Measured", "Ratio", "Target")
    rivals = {"Stable-Baselines3": lambda: sb3("mountain-cars", 2).round()}
    for name, flags in (("rejax", ""), ("rejax with fedrac's XLA flags", " ".join(XLA_FLAGS))):
        batching = min(("vmap", "map", "loop"), key=lambda way, flags=flags: rejax(way, flags)())
        rivals[f"{name} ({batching})"] = rejax(batching, flags)
    ours, *theirs = best(options.repeats, steady("mountain-cars"), *rivals.values())
    for name, time, target in zip(rivals, theirs, ("≥ 30", "≥ 1.25", ""), strict=True):
        compare("mountain-cars, a round", ["fedrac", name], [ours, time], target, invert=True)
    for preset in ("hoppers", "half-cheetahs"):
        times = best(1, steady(preset), lambda preset=preset: sb3(preset, 2).round())
        compare(f"{preset}, a round", ["fedrac", "Stable-Baselines3"], times, "", invert=True)
    launches = best(
        options.repeats,
        lambda: fedrac("mountain-cars", NO_EVALUATION, "federation.rounds=1").ends[0],
        lambda: sb3("mountain-cars", 1).ends[0],
    )
    compare("mountain-cars, launch to round 1", ["fedrac", "Stable-Baselines3"], launches, "≤ 0.33")


def scaling(options):
    header("Scaling", "Measured", "Ratio", "Target")
    for preset, rounds in (("mountain-cars", 60), ("hoppers", 5)) if len(CORES) > 1 else ():
        times = best(
            options.repeats, steady(preset, rounds=rounds), steady(preset, rounds=rounds, cores=2)
        )
        compare(f"{preset}, a round", ["one core", "two"], times, "≥ 1.7")

    def cars(clients):
        return steady(
            "mountain-cars",
            f"population.clients={clients}",
            "federation.strategy=scaffold",
            rounds=100,
        )

    few, *many = best(options.repeats, cars(60), cars(600), cars(6000))
    for clients, time in zip(("600", "6,000"), many, strict=True):
        compare("SCAFFOLD, a round", [f"{clients} cars", "60"], [time, few], "≤ 1.5")
    longer = steady("mountain-cars", "ppo.steps=20480", rounds=5)
    compare(
        "Ten times the steps",
        ["a round", "usually"],
        best(options.repeats, longer, steady("mountain-cars")),
        "≤ 11",
    )
    long, short = (
        fedrac("mountain-cars", NO_EVALUATION, f"federation.rounds={n}", memory=True)
        for n in (510, 51)
    )
    compare("Ten times the rounds", ["the run", "51 rounds"], [long.whole, short.whole], "≤ 11")
    row(
        "Memory over rounds",
        f"{long.megabytes[4]:.0f} MB at round 50, {long.megabytes[49]:.0f} MB at 500",
        "",
        "flat",
    )
    crowd = fedrac(
        "mountain-cars",
        "population.clients=6000",
        "federation.strategy=scaffold",
        cores=2,
        memory=True,
    )
    row(
        "6,000 cars under SCAFFOLD, evaluated",
        f"{max(crowd.megabytes):.0f} MB on two cores",
        "",
        "< 2 GB",
    )


def evaluations(options):
    header("A whole preset, two cores", "Time", "Evaluation's share", "Target")
    for preset in [*presets(options), "mountain-cars-600"]:
        run = fedrac(preset, *settings_for(preset, options), cores=2)
        row(preset, f"{run.whole:.0f} s", f"{run.evaluation_share():.0%}", "≤ 25%")


def main():
    parts = {part.__name__: part for part in (floors, peers, scaling, evaluations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, default=".venv-peers/bin/python", help="the peers' Python"
    )
    parser.add_argument("--maps", type=Path, help="a folder of street maps, to include Hong Kong")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


main()
