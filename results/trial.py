"""Draw the two trials' figures in docs/results.md, and rewrite their tables.

Each study is judged as its own preset says.
"""

import sys

from matplotlib.figure import Figure
from panels import both, draw, panels_of, put_under_figure, side_by_side, spelled
from tables import column, save

from fedrac.report.drawing import COLOURS, house_style
from fedrac.study.spec import read_spec
from fedrac.study.statistics import judge, paired_difference

# What, beside the population, makes a comparison.
FIRST = {
    "trial-cars": [],
    "trial-strategies": ["federation.strategy"],
    "trial-learner": ["name"],
    "trial-depth": ["ppo.critic_hidden"],
    "trial-robots": [],
    "trial-driving": [],
}
SECOND = {"second-trial-cars": [], "second-trial-robots": ["name"]}
RETITLED = {"critic 4": "authors' critic, deep", "critic 2": "authors' critic, shallow"}
CONCLUSIONS = {
    "better": COLOURS[0],
    "worse": COLOURS[1],
    "equivalent": COLOURS[2],
    "inconclusive": "grey",
}


def retitled(panels):
    return {tuple(RETITLED.get(word, word) for word in title): x for title, x in panels.items()}


def judged(panels, plan):
    """Each comparison's corrected difference, and what it lets us conclude."""
    for title, rows in panels.items():
        gap = paired_difference(*both(rows, plan.primary), len(panels))
        if gap.seeds != plan.seeds:
            sys.exit(f"{', '.join(title)} has {gap.seeds} of the plan's {plan.seeds} seeds.")
        yield title, gap, judge(gap, len(panels), plan.margin)


def table(studies):
    heads = "Seeds", "Actor-first v. critic-first", "Difference", "Verdict", "Correlation"
    yield "Comparison", *heads
    yield ["---"] * (1 + len(heads))
    for panels, plan in studies:
        digits = 0 if plan.margin >= 100 else 1
        for title, gap, found in judged(panels, plan):
            rows = panels[title]
            yield (
                ", ".join(title),
                str(plan.seeds),
                side_by_side(both(rows, plan.primary), digits),
                spelled(gap, digits),
                found.conclusion,
                f"{column(rows, 'advantage_correlation').mean():.2f}",
            )


def forest(studies):
    """Every comparison on one axis, whose unit is its margin."""
    lines = [(*line, plan) for panels, plan in studies for line in judged(panels, plan)]
    figure = Figure(figsize=(8, 1.2 + 0.26 * len(lines)))
    axes = figure.subplots()
    axes.axvspan(-1, 1, color="grey", alpha=0.12, lw=0)
    axes.axvline(0, color="grey", lw=0.8)
    marks = {}
    for y, (_, gap, found, plan) in enumerate(lines):
        mean, _, high = (value / plan.margin for value in gap[:3])
        colour = CONCLUSIONS[found.conclusion]
        marks[found.conclusion] = axes.errorbar(mean, y, xerr=high - mean, fmt="o", color=colour)
    axes.set_yticks(range(len(lines)), [", ".join(line[0]) for line in lines])
    axes.invert_yaxis()
    axes.set_xlabel("actor-first − critic-first at the end, in margins of equivalence")
    shown = [name for name in CONCLUSIONS if name in marks]
    figure.legend(map(marks.get, shown), shown, loc="outside upper center", ncols=4)
    return figure


def show_as_one_family(studies):
    """The plan corrects each study by itself. These verdicts outlast a correction over all."""
    lines = [(title, x, plan) for panels, plan in studies for title, x in panels.items()]
    for title, rows, plan in lines:
        gap = paired_difference(*both(rows, plan.primary), len(lines))
        if (found := judge(gap, len(lines), plan.margin).conclusion) != "inconclusive":
            print(f"{', '.join(title)}: {found}, {spelled(gap, 1)}")


def recorded(studies):
    """Return each study's runs by comparison, and its plan."""
    return {
        name: (retitled(panels_of(name, settings)), read_spec(name).design)
        for name, settings in studies.items()
    }


first = recorded(FIRST)
second = recorded(SECOND)
print("Corrected over the first trial:")
show_as_one_family(first.values())
print("Corrected over both trials:")
show_as_one_family((first | second).values())
with house_style():
    put_under_figure("results", "trial", table(first.values()))
    save(forest(first.values()), "trial")
    for name, study in second.items():
        put_under_figure("results", name, table([study]))
    for name in ("trial-cars", "trial-depth", *second):
        panels, _ = (first | second)[name]
        save(draw(panels), name)
