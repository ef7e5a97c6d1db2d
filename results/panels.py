"""A study on docs/results.md: its runs by comparison, their curves, and the table below."""

import re
import sys

from matplotlib.figure import Figure
from tables import HERE, LOOKS, ORDER, column, curves, grouped, plot_band, read_rows

from fedrac.report.drawing import count_along_x


def panels_of(name, settings):
    """A study's runs by their title, which is the population and the values of `settings`."""
    rows = read_rows(HERE / f"{name}.csv")
    titled = [row | {setting: named(setting, row[setting]) for setting in settings} for row in rows]
    return grouped(titled, "population", *settings)


def arms_of(rows):
    """By their order or, in a study that does not vary it, by their name."""
    groups = grouped(rows, "reference", ORDER if ORDER in rows[0] else "name")
    return {reference or arm: own for (reference, arm), own in groups.items()}


def both(rows, measure):
    arms = arms_of(rows)
    return column(arms["actor-first"], measure), column(arms["critic-first"], measure)


def named(setting, value):
    """A setting's value as a title has it. Hidden layers are only counted."""
    if setting.endswith("_hidden"):
        return f"{setting.removeprefix('ppo.').removesuffix('_hidden')} {value.count(',') + 1}"
    return f"λ = {value}" if setting == "ppo.gae_lambda" else value


def spelled(gap, digits):
    mean, low, high = (f"{value:+,.{digits}f}".replace("-", "−") for value in gap[:3])
    return f"{mean} [{low}, {high}]"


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
