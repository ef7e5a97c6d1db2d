"""Draw an exploratory figure, and rewrite the table under it. Usage: paper.py NAME..."""

import sys

from panels import arms_of, draw, panels_of, put_under_figure, side_by_side, spelled
from tables import column, save

from fedrac.report.drawing import house_style
from fedrac.study.statistics import judge, paired_difference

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


def contrast(arm, baseline, measure, comparisons):
    ours, theirs = column(arm, measure), column(baseline, measure)
    gap = paired_difference(ours, theirs, comparisons)
    digits = 0 if abs(theirs).max() > 300 else 1
    means = side_by_side((ours, theirs), digits)
    return f"{means} | {spelled(gap, digits)}", judge(gap, comparisons).conclusion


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


for name in sys.argv[1:]:
    columns, baseline, pairs = STUDIES[name]
    panels = panels_of(name, columns)
    put_under_figure("exploratory", name, table(panels, baseline, pairs))
    with house_style():
        save(draw(panels), name)
