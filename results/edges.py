"""Draw which cars the order matters for. Usage: edges.py FOLDER..., each a part of trial-cars."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tables import LOOKS, ORDER, grouped, read_rows, save

from fedrac.report.drawing import house_style

POPULATIONS = ("mountain-cars", "mountain-cars-high")
EDGE = -1.35  # cars with a lower shift often miss the goal
BAND = 0.1


def returns_by_shift(cars):
    """The cars' shifts, and their returns under each order."""
    pairs = [{row[ORDER]: row for row in rows} for rows in grouped(cars, "seed", "client").values()]
    shifts = np.array([float(pair["actor-first"]["params.shift"]) for pair in pairs])
    return shifts, {
        order: np.array([float(pair[order]["return"]) for pair in pairs]) for order in pairs[0]
    }


def plot(axes, shifts, returns):
    bands = np.floor(shifts / BAND)
    for order, values in returns.items():
        means = [values[bands == band].mean() for band in np.unique(bands)]
        axes.plot((np.unique(bands) + 0.5) * BAND, means, "o-", ms=3, label=order, **LOOKS[order])
    axes.set_xlabel("the car's shift")


def split(shifts, returns):
    gains, at_edge = returns["actor-first"] - returns["critic-first"], shifts < EDGE
    return (
        f"{at_edge.mean():.0%} of cars are at the edge, and add {(gains * at_edge).mean():+.1f} "
        f"to the mean gain; the rest add {(gains * ~at_edge).mean():+.1f}"
    )


rows = [row for folder in sys.argv[1:] for row in read_rows(Path(folder) / "clients.csv")]
by_population = grouped(rows, "population")
with house_style():
    figure = Figure(figsize=(9, 3.2))
    for axes, population in zip(figure.subplots(1, 2), POPULATIONS, strict=True):
        cars = by_population[population,]
        shifts, returns = returns_by_shift(cars)
        plot(axes, shifts, returns)
        axes.set(title=population, ylabel="mean return at the end")
        print(population, len(grouped(cars, "seed")), "seeds:", split(shifts, returns))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    save(figure, "trial-edges")
