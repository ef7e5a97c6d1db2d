"""Draw a figure of docs/results.md, and rewrite the table under it. Usage: paper.py NAME..."""

import re
import sys

from matplotlib.figure import Figure
from tables import HERE, LOOKS, ORDER, column, curves, grouped, plot_band, read_rows, save

from fedrac.report.drawing import count_along_x, house_style
from fedrac.study.statistics import paired_difference, verdict

MEASURES = ("area", "final")
VERDICTS = 3  # for each pair, as in a study's own report, which also judges the worst client
# For each study: what, beside the population, makes a panel; the baseline; and how many pairs
# the whole study has. A part of it is held to the whole's correction.
STUDIES = {
    "figure-1": (["federation.strategy"], "critic-first", 9),
    "figure-2": (["ppo.actor_hidden", "ppo.critic_hidden"], "critic-first", 4),
    "figure-3": (["federation.strategy"], "critic-first", 12),
    "beyond-lambda": (["ppo.gae_lambda"], "critic-first", 6),
    "beyond-references": ([], "actor-first", 8),
    "beyond-statistics": (["federation.statistics"], "critic-first", 2),
    "beyond-defaults": ([], "paper", 2),
}


def arms_of(rows):
    """By their order or, in a study that does not vary it, by their name."""
    groups = grouped(rows, "reference", ORDER if ORDER in rows[0] else "name")
    return {reference or arm: own for (reference, arm), own in groups.items()}


def named(setting, value):
    """A setting's value as a title has it. Hidden layers are only counted."""
    if setting.endswith("_hidden"):
        return f"{setting.removeprefix('ppo.').removesuffix('_hidden')} {value.count(',') + 1}"
    return f"λ = {value}" if setting == "ppo.gae_lambda" else value


def contrast(arm, baseline, measure, comparisons):
    ours, theirs = column(arm, measure), column(baseline, measure)
    gap = paired_difference(ours, theirs, comparisons)
    digits = 0 if abs(theirs).max() > 300 else 1
    means = f"{ours.mean():,.{digits}f} v. {theirs.mean():,.{digits}f}"
    mean, low, high = (f"{value:+,.{digits}f}" for value in gap[:3])
    return f"{means} | {mean} [{low}, {high}]".replace("-", "−"), verdict(gap)


def table(panels, baseline, pairs):
    yield f"Against {baseline}", "Over the run", "Difference", "At the end", "Difference", "Verdict"
    yield ["---"] * 6
    for title, rows in panels.items():
        arms = arms_of(rows)
        for name in (name for name in arms if name != baseline):
            found = [contrast(arms[name], arms[baseline], m, pairs * VERDICTS) for m in MEASURES]
            cells, verdicts = zip(*found, strict=True)
            label = ", ".join(title if len(arms) == 2 else [*title, name])
            yield label, *cells, "; ".join(dict.fromkeys(verdicts))


def put_under_figure(name, rows):
    page, lines = HERE.parent / "docs/results.md", (f"| {' | '.join(row)} |\n" for row in rows)
    old_table = rf"(?<=\(images/{name}\.png\)\n\n)(\|.*\n)+"
    text, found = re.subn(old_table, "".join(lines), page.read_text("utf-8"))
    if not found:
        sys.exit(f"{page} needs images/{name}.png, with a table under it.")
    page.write_text(text, "utf-8")


def draw(panels):
    populations = grouped([{"population": key[0], "key": key} for key in panels], "population")
    across = max(map(len, populations.values()))
    figure = Figure(figsize=(min(10.5, 3 + 3 * across), 0.5 + 2.3 * len(populations)))
    grid = figure.subplots(len(populations), across, squeeze=False, sharey="row")
    for line, members in zip(grid, populations.values(), strict=True):
        for axes, member in zip(line, members, strict=False):
            for name, rows in arms_of(panels[member["key"]]).items():
                rounds, returns = curves(rows)
                plot_band(axes, rounds, returns.T, label=name, marker="o", ms=3, **LOOKS[name])
            axes.set_title(", ".join(member["key"]))
            count_along_x(axes, "round")
        for axes in line[len(members) :]:
            axes.set_axis_off()
        line[0].set_ylabel("evaluation return")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


for name in sys.argv[1:]:
    columns, baseline, pairs = STUDIES[name]
    rows = read_rows(HERE / f"{name}.csv")
    titled = [row | {setting: named(setting, row[setting]) for setting in columns} for row in rows]
    panels = grouped(titled, "population", *columns)
    put_under_figure(name, table(panels, baseline, pairs))
    with house_style():
        save(draw(panels), name)
