"""Print the tables of docs/unlike-clients.md, and draw return against traffic."""

import numpy as np
from matplotlib.figure import Figure
from tables import HERE, LOOKS, column, grouped, read_rows, save

from fedrac.report.drawing import house_style
from fedrac.report.pages import number
from fedrac.study.statistics import paired_difference

MEASURES = {"final": "The mean car", "worst": "The worst car"}


def arms_in(study):
    groups = grouped(read_rows(HERE / f"fleet-{study}.csv"), "reference", "name")
    return {reference or name: rows for (reference, name), rows in groups.items()}


def spread(values):
    return f"{number(values.mean())} ({number(values.min())} to {number(values.max())})"


def print_targets():
    for name, rows in arms_in("targets").items():
        print(f"| {name} | {' | '.join(spread(column(rows, m)) for m in MEASURES)} |")


def print_tasks():
    arms = arms_in("tasks")
    for task in dict.fromkeys(name.partition(",")[0] for name in arms):
        ours, theirs = arms[f"{task}, fleet"], arms[f"{task}, defaults"]
        cells = [
            " / ".join(number(column(rows, measure).mean()) for measure in MEASURES)
            for rows in (theirs, ours)
        ]
        gap = paired_difference(column(ours, "final"), column(theirs, "final"), 1)
        mean, low, high = (number(value, signed=True) for value in gap[:3])
        print(f"| {task} | {' | '.join(cells)} | {mean} [{low}, {high}] |")


def draw_traffic():
    arms, figure = arms_in("traffic"), Figure(figsize=(10.5, 3.2))
    counts = sorted(filter(str.isdigit, arms), key=int)
    for axes, (measure, title) in zip(figure.subplots(1, 2), MEASURES.items(), strict=True):
        means = {
            name: (column(rows, "bytes").mean() / 1e6, column(rows, measure).mean())
            for name, rows in arms.items()
        }
        line = np.array([means[count] for count in counts])
        axes.plot(*line.T, "o-", label="fleet, by its exchanges", **LOOKS["fleet"])
        for count in counts:
            axes.annotate(count, means[count], (7, -12), textcoords="offset points")
        for name in "paper", "pooled":
            axes.plot(*means[name], "s", label=name, **LOOKS[name])
        for name in (*counts, "paper", "pooled"):
            seeds = column(arms[name], "bytes") / 1e6, column(arms[name], measure)
            axes.plot(*seeds, ".", alpha=0.35, **LOOKS.get(name, LOOKS["fleet"]))
        axes.axhline(means["alone"][1], ls="--", label="alone, with no traffic", **LOOKS["alone"])
        axes.set(title=title, xscale="log", xlabel="traffic of the run, MB", ylabel="return")
        axes.xaxis.set(major_formatter="{x:,.0f}", minor_formatter="")
        axes.margins(y=0.12)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


print_targets()
print_tasks()
with house_style():
    save(draw_traffic(), "fleet-traffic")
