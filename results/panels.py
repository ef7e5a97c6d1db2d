"""A study in the manual: its runs by comparison, their curves, and the table below."""

import re
import sys

from matplotlib.figure import Figure
from tables import HERE, LOOKS, ORDER, column, curves, grouped, plot_band, read_rows

from fedrac.report.drawing import count_along_x


def panels_of(name, settings):
    """A study's runs by their title, which is the population and the values of `settings`.

    A population with a single arm bears that arm's name, which its title then has only once.
    """
    rows = read_rows(HERE / f"{name}.csv")
    titled = [row | {setting: named(setting, row[setting]) for setting in settings} for row in rows]
    panels = grouped(titled, "population", *settings)
    return {tuple(dict.fromkeys(title)): runs for title, runs in panels.items()}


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
    return value


def spelled(gap, digits):
    mean, low, high = (f"{value:+,.{digits}f}".replace("-", "−") for value in gap[:3])
    return f"{mean} [{low}, {high}]"


def side_by_side(samples, digits):
    return " v. ".join(f"{sample.mean():,.{digits}f}" for sample in samples).replace("-", "−")


def put_under_figure(topic, name, rows):
    page = HERE.parent / "docs" / f"{topic}.md"
    lines = (f"| {' | '.join(row)} |\n" for row in rows)
    old_table = rf"(?<=\(images/{name}\.png\)\n\n)(\|.*\n)+"
    text, found = re.subn(old_table, "".join(lines), page.read_text("utf-8"))
    if not found:
        sys.exit(f"{page} needs images/{name}.png, with a table under it.")
    page.write_text(text, "utf-8")


def draw(panels):
    """The panels' curves, side by side. Those of the first population share their scale."""
    figure = Figure(figsize=(min(10.5, 3 + 3 * len(panels)), 2.8))
    line = figure.subplots(1, len(panels))
    titles = list(panels)
    for axes, title in zip(line, titles, strict=True):
        for name, rows in arms_of(panels[title]).items():
            rounds, returns = curves(rows)
            plot_band(axes, rounds, returns.T, label=name, marker="o", ms=3, **LOOKS[name])
        axes.set_title(", ".join(title))
        count_along_x(axes, "round")
        if title[0] == titles[0][0]:
            axes.sharey(line[0])
    line[0].set_ylabel("evaluation return")
    figure.legend(*line[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure
