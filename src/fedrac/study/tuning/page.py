"""Write a search's table and page."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fedrac.report import drawing
from fedrac.report.pages import fill
from fedrac.study.arms import as_text
from fedrac.study.folder import OwnFiles
from fedrac.study.spec import MEASURES
from fedrac.study.tables import to_csv
from fedrac.study.tuning.search import Trial
from fedrac.study.tuning.space import Space, Tuning

ACROSS = 3


def write_page(
    files: OwnFiles,
    name: str,
    tuning: Tuning,
    trials: Sequence[Trial],
    winner: Trial,
    difference: dict[str, Any],
    kept: bool,
    warnings: Sequence[str],
) -> None:
    """Write a search's trials.csv and report.html."""
    ranked = sorted(trials, key=lambda t: (max(t.scores, default=0), t.score or 0), reverse=True)
    rows = [
        {
            "trial": t.number,
            "status": t.status,
            "rounds": max(t.scores, default=0),
            "score": t.score,
        }
        | {key: as_text(value) for key, value in t.settings.items()}
        | {"folder": t.folder and f"trials/{t.folder}", "error": t.error}
        for t in ranked
    ]
    files.write(files.folder / "trials.csv", to_csv(rows))
    with drawing.house_style():
        picture = drawing.render(_scores_by_setting(tuning.space, trials))
    page = fill(
        "tuning.html",
        title=name,
        tuning=tuning,
        measure=MEASURES[tuning.measure],
        rows=rows,
        winner={key: as_text(value) for key, value in winner.settings.items()},
        difference=difference,
        kept=kept,
        warnings=warnings,
        scores=picture,
    )
    files.write(files.folder / "report.html", page)


def _scores_by_setting(space: Space, trials: Sequence[Trial]) -> Figure:
    """Draw the scores against each setting, at the first rung, which all trials reach."""
    scored = [trial for trial in trials if trial.scores]
    down = math.ceil(len(space) / ACROSS)
    rounds = min(scored[0].scores)
    figure = Figure(figsize=(drawing.WIDTH, 2.6 * down))
    grid = figure.subplots(down, ACROSS, squeeze=False, sharey=True)
    colours = [drawing.COLOURS[0] if t.status == "done" else drawing.MUTED for t in scored]
    for axes, (key, draw) in zip(grid.flat, space.items(), strict=False):
        places = [trial.settings[key] for trial in scored]
        if draw.values:
            places = list(map(draw.values.index, places))
            labels = [drawing.fitted(as_text(value), 12) for value in draw.values]
            axes.set_xticks(range(len(labels)), labels)
            axes.set_xlim(-0.5, len(labels) - 0.5)
        elif draw.log_uniform:
            axes.set_xscale("log")
            low, high = draw.log_uniform
            steps = (1, 2, 5) if high / low <= 100 else (1,)
            axes.xaxis.set(
                major_locator=LogLocator(subs=steps), major_formatter="{x:g}", minor_formatter=""
            )
            axes.set_xlim(low / 1.1, high * 1.1)
        axes.scatter(places, [trial.scores[rounds] for trial in scored], c=colours, s=24, lw=0)
        axes.set_xlabel(drawing.fitted(key, 40))
    for axes in grid.flat[len(space) :]:
        axes.set_axis_off()
    for axes in grid[:, 0]:
        axes.set_ylabel(f"score after {rounds} rounds")
    return figure
