"""Write a study's tables, figures and page, from whatever its runs have finished."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from fedrac.report.drawing import (
    COLOURS,
    INK,
    MUTED,
    WIDTH,
    add_legend,
    count_along_x,
    house_style,
    render,
    space_ticks,
    typeset,
)
from fedrac.report.pages import fill
from fedrac.study import tables
from fedrac.study.findings import ArmResults, Panel, find
from fedrac.study.folder import Arm, OwnFiles, StudyFolder
from fedrac.study.results import read_results, scores
from fedrac.study.spec import MEASURES, Reporting
from fedrac.study.statistics import Interval, mean_interval
from fedrac.study.tables import Row, to_latex

COSTS = {"rounds": "", "environment steps": "", "traffic": "B"}  # a curve's columns, with units
VERDICT_COLOURS = {"better": "#00805d", "worse": "#c44e00", "equivalent": COLOURS[0]}
REFERENCE_DASHES = {"alone": ":", "pooled": "--"}
FEW_ARMS = 4  # more bands than this hide each other
ROWS_PER_FIGURE = 4
MAX_MARKED_POINTS = 15
WIDE = 9  # inches. A narrower figure has curves against rounds only, and only the judged measures
LETTERS_AN_INCH = 10
RUNG_LETTERS = 44  # in a line of a label, at most


@dataclass(frozen=True)
class Study:
    """A study's folder, with the rows of its summary.csv and its differences.csv as dicts."""

    folder: Path
    summary: list[Row]
    differences: list[Row]


def write_outputs(folder: StudyFolder) -> Study:
    """Write every output anew. No lock is taken, so that a study can be read while it runs."""
    manifest = folder.read_manifest()
    files = folder.claim_outputs()
    results = read_results(folder, manifest)
    panels = find(manifest, results)
    summary = tables.summary_rows(manifest, results)
    differences = tables.difference_rows(manifest, panels)
    run = tables.run_columns(manifest)
    for path, rows, columns in (
        (folder.summary, summary, run),
        (folder.differences, differences, tables.DIFFERENCE_COLUMNS),
        (folder.curves, tables.curve_rows(manifest, results), [*run, *tables.CURVE_COLUMNS]),
        (folder.clients, tables.client_rows(manifest, results), tables.client_columns(manifest)),
    ):
        files.write(path, tables.to_csv(rows, columns))
    files.write(folder.latex, to_latex(manifest, panels))
    pictures = _write_figures(folder, files, panels, manifest.reporting)
    common, varied = _split_settings(manifest.arms)
    page = fill(
        "study.html",
        title=manifest.name,
        study=manifest,
        panels=list(zip(panels, pictures, strict=True)),
        runs=Counter(row["status"] for row in summary),
        verdicts=Counter(row["conclusion"] for row in differences if row["conclusion"]),
        stages=[stage for row in results for result in row for stage in result.stages],
        stale=Counter(row["stale"] for row in summary if row["stale"]),
        titles=MEASURES,
        common=common,
        varied=varied,
    )
    files.write(folder.report, page)
    return Study(folder.path, summary, differences)


def _write_figures(
    folder: StudyFolder, files: OwnFiles, panels: Sequence[Panel], reporting: Reporting
) -> list[dict[str, list[bytes]]]:
    """Write the figures, and return each panel's PNGs by kind. No label names a file."""
    folder.figures.mkdir(exist_ok=True)
    stale = set(folder.figure_files())
    pictures: list[dict[str, list[bytes]]] = [defaultdict(list) for _ in panels]
    with house_style(math=True):
        for number, (panel, own) in enumerate(zip(panels, pictures, strict=True), start=1):
            for kind, figure in draw_panel(panel, reporting):
                own[kind].append(render(figure))
                stem = f"{number}-{kind}" + (f"-{len(own[kind])}" if own[kind][1:] else "")
                for suffix, content in (("png", own[kind][-1]), ("pdf", render(figure, "pdf"))):
                    files.write(file := folder.figures / f"{stem}.{suffix}", content)
                    stale.discard(file)
    for file in stale:
        files.remove(file)
    return pictures


def _split_settings(arms: Sequence[Arm]) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that all arms share, and the names of the others."""
    names = dict.fromkeys(name for arm in arms for name in arm.settings)
    varied = [n for n in names if len({json.dumps(arm.settings.get(n)) for arm in arms}) > 1]
    return {name: value for name, value in arms[0].settings.items() if name not in varied}, varied


def draw_panel(panel: Panel, reporting: Reporting) -> Iterator[tuple[str, Figure]]:
    """Yield each of a population's figures with its kind, once a run has finished."""
    ready = [outcome for outcome in panel.outcomes if outcome.done]
    if not ready:
        return
    width = reporting.figure_width or WIDTH
    if panel.comparisons:
        yield "differences", _draw_differences(panel, reporting, width)
    rows = curve_rows(panel)
    limits = _return_limits(ready)
    for first in range(0, len(rows), ROWS_PER_FIGURE):
        some = rows[first : first + ROWS_PER_FIGURE]
        yield "curves", _draw_curves(panel.title, some, limits, width)
    measures = reporting.measures if width >= WIDE else reporting.judged
    yield "scores", _draw_scores(panel, measures, width)


def curve_rows(panel: Panel) -> list[list[ArmResults]]:
    """Group the arms that share axes: a baseline, those compared with it, and the references."""
    references = [outcome for outcome in panel.outcomes if outcome.arm.reference]
    arms = [outcome for outcome in panel.outcomes if not outcome.arm.reference]
    baselines = {pair.outcome: pair.baseline for pair in panel.comparisons}
    rows = [arms]
    if len(arms) > FEW_ARMS:
        rows = []
        per_row = len(COLOURS) - 1
        for base in (arm for arm in arms if arm not in baselines):
            others = [arm for arm in arms if baselines.get(arm) is base]
            rows += [[base, *others[n : n + per_row]] for n in range(0, len(others) or 1, per_row)]
    return [row + references for row in rows if any(outcome.done for outcome in row + references)]


def _draw_curves(
    title: str, rows: Sequence[list[ArmResults]], limits: tuple[float, float], width: float
) -> Figure:
    """Draw the learning curves, with the legend beside them or, if narrow, under them."""
    if width >= WIDE:
        figure = _titled(title, width, 0.3 + 2.6 * len(rows))
        letters = 26
        grid = figure.subplots(len(rows), 4, squeeze=False, width_ratios=[1, 1, 1, 0.8])
    else:
        heights = [height for row in rows for height in (0.55 * width, 0.2 * len(row))]
        figure = _titled(title, width, 0.3 + sum(heights) + 0.5 * len(rows))
        grid = figure.subplots(len(heights), height_ratios=heights).reshape(-1, 2)
        letters = int(LETTERS_AN_INCH * width)
    for (*panels, key), row in zip(grid, rows, strict=True):
        looks = {o: _look(o, place) for place, o in enumerate(row) if o.done}
        for outcome, look in looks.items():
            _plot_curve(panels, outcome.curves(), look)
        for axes, (cost, unit) in zip(panels, COSTS.items(), strict=False):
            count_along_x(axes, cost)
            axes.xaxis.set_major_formatter(EngFormatter(unit, sep=" " if unit else ""))
            axes.set(xlim=(0, None), ylim=limits)
            axes.tick_params(labelleft=axes is panels[0])
        panels[0].set_ylabel("evaluation return")
        key.set_axis_off()
        handles = [Line2D([], [], **look) for look in looks.values()]
        labels = [typeset(o.name, letters, 3 if len(looks) <= 4 else 2) for o in looks]
        add_legend(key, handles, labels, loc="upper left", fontsize=8.5, borderaxespad=0)
    return figure


def _plot_curve(panels: Sequence[Axes], curves: np.ndarray, look: dict[str, Any]) -> None:
    mean, low, high, seeds = np.array([mean_interval(point) for point in curves[:, :, -1].T]).T
    marker = "o" if len(mean) <= MAX_MARKED_POINTS else ""
    for axes, cost in zip(panels, curves.mean(axis=0).T, strict=False):
        if not cost.any():  # clients alone send nothing, so this is what no traffic at all buys
            axes.axhline(mean[-1], **look)
            continue
        axes.plot(cost, mean, marker=marker, markersize=3, **look)
        if seeds[0] > 1 and len(mean) > 1:
            axes.fill_between(cost, low, high, color=look["color"], alpha=0.13, lw=0)
        elif seeds[0] > 1:
            axes.vlines(cost, low, high, color=look["color"], alpha=0.4)


def _look(outcome: ArmResults, place: int) -> dict[str, Any]:
    if outcome.arm.reference:
        dashes = REFERENCE_DASHES[outcome.arm.settings["federation.mode"]]
        return {"color": MUTED, "linestyle": dashes, "lw": 1.4}
    return {"color": COLOURS[place]}


def _return_limits(outcomes: Sequence[ArmResults]) -> tuple[float, float]:
    """Return limits round the measured returns. A band of few seeds would flatten them."""
    returns = np.concatenate([run.curve[:, -1] for outcome in outcomes for run in outcome.done])
    margin = 0.12 * np.ptp(returns) or max(1.0, 0.1 * abs(returns[0]))
    return returns.min() - margin, returns.max() + margin


def _draw_scores(panel: Panel, measures: Sequence[str], width: float) -> Figure:
    labels = [_rung_label(outcome.name, width, 3) for outcome in panel.outcomes]
    figure, panels = _ladders(panel.title, labels, measures, width)
    for measure, axes in panels.items():
        for rung, outcome in enumerate(panel.outcomes):
            colour = MUTED if outcome.arm.reference else COLOURS[0]
            seeds = scores(outcome.results, measure)
            axes.plot(seeds, np.full(len(seeds), rung + 0.24), "o", c=colour, ms=3, alpha=0.45)
            _plot_interval(axes, rung, outcome.interval(measure), colour)
    return figure


def _draw_differences(panel: Panel, reporting: Reporting, width: float) -> Figure:
    labels = [
        "\n".join(
            _rung_label(words, width, 2)
            for words in (pair.outcome.arm.label, f"against {pair.against}")
        )
        for pair in panel.comparisons
    ]
    figure, panels = _ladders(panel.title, labels, reporting.judged, width)
    for measure, axes in panels.items():
        axes.axvline(0, color=INK, lw=0.9)
        axes.set_xlabel("difference")
        if margin := reporting.margin:
            axes.axvspan(-margin, margin, color=COLOURS[0], alpha=0.1, lw=0)
        for rung, pair in enumerate(panel.comparisons):
            colour = VERDICT_COLOURS.get(pair.judgements[measure].conclusion, MUTED)
            _plot_interval(axes, rung, pair.differences[measure], colour)
    return figure


def _ladders(
    title: str, labels: Sequence[str], measures: Sequence[str], width: float
) -> tuple[Figure, dict[str, Axes]]:
    """Make a figure with a panel for each measure, and in each a row for each label."""
    rows = math.ceil(len(measures) / max(1, int(width / 2.6)))
    columns = math.ceil(len(measures) / rows)
    lines = max(2, *(len(label.splitlines()) for label in labels))
    figure = _titled(title, width, 0.35 + rows * (0.9 + (0.1 + 0.15 * lines) * len(labels)))
    panels = {name: figure.add_subplot(rows, columns, n + 1) for n, name in enumerate(measures)}
    for measure, axes in panels.items():
        axes.set(title=MEASURES[measure], ylim=(len(labels) - 0.4, -0.6), yticks=[])
        space_ticks(axes)
        axes.spines["left"].set_visible(False)
        for rung in range(1, len(labels), 2):
            axes.axhspan(rung - 0.5, rung + 0.5, color="#f4f6f9", lw=0, zorder=0)
    for axes in figure.axes[::columns]:
        axes.set_yticks(range(len(labels)), labels, color=INK, fontsize=8.5)
        axes.tick_params(axis="y", length=0, grid_alpha=0)
    return figure, panels


def _rung_label(words: str, width: float, lines: int) -> str:
    """Fit a row's label. In a narrow figure it takes more `lines`, and loses no more text."""
    letters = min(RUNG_LETTERS, int(0.55 * LETTERS_AN_INCH * width))
    return typeset(words, letters, math.ceil(lines * RUNG_LETTERS / letters))


def _plot_interval(axes: Axes, rung: int, interval: Interval, colour: str) -> None:
    """Draw a mean with its interval, or as a hollow dot if it has none."""
    if interval.bounded:
        axes.plot([interval.low, interval.high], [rung, rung], color=colour, lw=2)
    axes.plot(interval.mean, rung, "o", c=colour, ms=6, mfc=colour if interval.bounded else "white")


def _titled(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height))
    words = typeset(title, int(LETTERS_AN_INCH * width))
    figure.suptitle(words, x=0.005, ha="left", weight="bold", fontsize=11)
    return figure
