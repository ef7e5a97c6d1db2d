"""Print SAC's table in docs/results.md, draw what federating buys it, and rewrite that table."""

import numpy as np
from matplotlib.figure import Figure
from panels import put_under_figure
from tables import HERE, column, curves, grouped, read_rows, save

from fedrac.config.sac import SAC
from fedrac.report.drawing import COLOURS, house_style
from fedrac.report.pages import number

GOALS = (1000, 3000)


def arms_in(study):
    groups = grouped(read_rows(HERE / f"{study}.csv"), "name")
    return {name: rows for (name,), rows in groups.items()}


def spread(values):
    return f"{number(values.mean())} ({number(values.min())} to {number(values.max())})"


def against_steps(rows):
    """Return a client's training steps at each evaluation, and the returns there: a seed a row."""
    rounds, returns = curves(rows)
    steps = np.cumsum([SAC().steps_in(number) for number in range(1, rounds[-1] + 1)])
    return steps[rounds - 1], returns


def steps_to(goal, rows):
    """Return where the seeds' mean curve first passes `goal`, between two evaluations."""
    steps, returns = against_steps(rows)
    mean = returns.mean(0)
    if mean.max() < goal:
        return "not reached"
    after = int((mean >= goal).argmax())
    around = slice(after - 1, after + 1)
    return f"{round(np.interp(goal, mean[around], steps[around]), -2):,.0f}"


def table(fleets):
    yield (
        "Half Cheetahs",
        "Seeds",
        *(f"Steps to {goal:,}" for goal in GOALS),
        "Last",
        "Worst client",
    )
    yield ["---"] * (4 + len(GOALS))
    for name, rows in fleets.items():
        reached = (steps_to(goal, rows) for goal in GOALS)
        last = spread(column(rows, "final")), number(column(rows, "worst").mean())
        yield name, str(len(rows)), *reached, *last


def drawn(fleets):
    figure = Figure(figsize=(7.5, 3.6))
    axes = figure.subplots()
    for colour, (name, rows) in zip(COLOURS, fleets.items(), strict=False):
        steps, returns = against_steps(rows)
        style = "-" if "federated" in name else "--"
        axes.plot(steps, returns.mean(0), style, color=colour, label=name)
    axes.set(xlabel="training steps of each client", ylabel="mean return")
    axes.legend()
    return figure


tasks = arms_in("few-steps")
for name, rows in tasks.items():
    best = curves(rows)[1].max(1)
    print(name, *map(spread, (column(rows, "final"), column(rows, "worst"), best)), sep=" | ")
fleets = arms_in("few-steps-fleets") | {"6 federated": tasks["Six Half Cheetahs"]}
order = "6 alone", "2 federated", "6 federated", "12 federated", "6 pooled"
fleets = {name: fleets[name] for name in order}
with house_style():
    put_under_figure("results", "few-steps", table(fleets))
    save(drawn(fleets), "few-steps")
