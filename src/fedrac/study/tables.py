"""A study's results as CSV, and its verdicts as a LaTeX table for a paper that loads booktabs.

A label stays text when a spreadsheet opens it.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fedrac.report.drawing import for_latex
from fedrac.report.pages import MISSING, number
from fedrac.study.arms import as_text, population_seed
from fedrac.study.findings import ArmResults, Comparison, Panel, count_verdicts
from fedrac.study.folder import Manifest
from fedrac.study.results import TIME, Result
from fedrac.study.spec import ARMS, MEASURES
from fedrac.study.statistics import Interval

FORMAT_VERSION = 1
# Also after a semicolon or a line break, where another locale's spreadsheet starts a new cell.
FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")

DIFFERENCE_COLUMNS = (
    *("population", "arm", "baseline", "measure", "seeds", "difference", "low", "high"),
    *("verdict", "comparisons", "conclusion", "margin", "seeds_needed", "coverage", "caveat"),
    "flattered",
)
CURVE_COLUMNS = ("round", "steps", "bytes", "return", "worst", "clients_scored")
CLIENT_COLUMNS = ("client", "return", "left_out", "name", "stderr", "held_out")

Row = dict[str, Any]
Results = Sequence[Sequence[Result]]

LATEX_FORMAT_VERSION = 1
HEADS = ("Arm", "Seeds", "Mean", "Against", "Difference", "Verdict")


def run_columns(manifest: Manifest) -> list[str]:
    """Return the columns that say which run a row belongs to."""
    return ["population", "arm", *("name" if a == ARMS else a for a in manifest.axes), "seed"]


def client_columns(manifest: Manifest) -> list[str]:
    return [*map(_beside_clients, run_columns(manifest)), *CLIENT_COLUMNS]


def summary_rows(manifest: Manifest, results: Results) -> list[Row]:
    """Return the rows of summary.csv."""
    return [
        {
            **run,
            "status": result.status,
            **{measure: result.measures.get(measure) for measure in ("final", "area", "worst")},
            **result.spent,
            "folder": f"runs/{folder}",
            **{measure: result.measures.get(measure) for measure in ("median", "failing")},
            "clients": settings["population.clients"],
            "clients_scored": result.clients_scored,
            "population_seed": population_seed(
                settings["population.seed"], run["seed"], manifest.vary_population
            ),
            "stale": result.stale,
        }
        for run, settings, folder, result in _runs(manifest, results)
    ]


def curve_rows(manifest: Manifest, results: Results) -> list[Row]:
    """Return the rows of curves.csv."""
    return [
        run | {column: point[column] for column in (*CURVE_COLUMNS, TIME) if column in point}
        for run, *_, result in _runs(manifest, results)
        for point in result.evaluations
    ]


def client_rows(manifest: Manifest, results: Results) -> list[Row]:
    """Return the rows of clients.csv."""
    return [
        {_beside_clients(column): cell for column, cell in run.items()}
        | {"client": client["id"], "return": client.get("return")}
        | {column: client.get(column) for column in ("left_out", "name", "stderr", "held_out")}
        | {f"params.{name}": as_text(value) for name, value in client.get("params", {}).items()}
        for run, *_, result in _runs(manifest, results)
        for client in result.clients
    ]


def difference_rows(manifest: Manifest, panels: Sequence[Panel]) -> list[Row]:
    """Return the rows of differences.csv."""
    return [
        dict.fromkeys(DIFFERENCE_COLUMNS) | _difference_row(manifest, pair, measure)
        for panel in panels
        for pair in panel.comparisons
        for measure in pair.differences
    ]


def _beside_clients(column: str) -> str:
    """Return a run's column as clients.csv calls it, where `name` is the client's."""
    return "arm_name" if column == "name" else column


def _difference_row(manifest: Manifest, pair: Comparison, measure: str) -> Row:
    difference = pair.differences[measure]
    row = {
        "population": pair.outcome.arm.population,
        "arm": pair.outcome.arm.label,
        "baseline": pair.baseline.arm.label,
        "measure": measure,
        "seeds": difference.seeds,
        "difference": difference.mean if difference.seeds else None,
        "comparisons": 1,
        "coverage": pair.coverage or None,
        "caveat": pair.caveat or None,
    }
    if difference.bounded:
        row |= {"low": difference.low, "high": difference.high}
    if judgement := pair.judgements.get(measure):
        row |= {"comparisons": count_verdicts(manifest), "margin": manifest.reporting.margin}
        row |= judgement._asdict()
        row["flattered"] = " and ".join(pair.flattered[measure]) or None
    return row


def _runs(manifest: Manifest, results: Results) -> Iterator[tuple[Row, Row, str, Result]]:
    """Yield each run's own columns, its arm's settings, its folder and its result."""
    for arm, row in zip(manifest.arms, results, strict=True):
        for seed, folder, result in zip(manifest.seeds, arm.runs, row, strict=True):
            cells = [arm.population, arm.label, *map(arm.place.get, manifest.axes), seed]
            yield dict(zip(run_columns(manifest), cells, strict=True)), arm.settings, folder, result


def to_csv(rows: Sequence[Row], first_columns: Sequence[str] = ()) -> str:
    """Return the rows as CSV. `first_columns` head even a table without rows."""
    columns = list(dict.fromkeys([*first_columns, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_cell, [*columns, "format_version"]))
    writer.writerows([*map(as_cell, map(row.get, columns)), FORMAT_VERSION] for row in rows)
    return text.getvalue()


def as_cell(value: Any) -> Any:
    """Return a value for a spreadsheet. Text that looks like a formula gets an apostrophe."""
    if isinstance(value, str) and not NUMBER.fullmatch(value):
        return FORMULA_START.sub(r"\1'", re.sub(r"\r\n?", "\n", value))
    return value


def to_latex(manifest: Manifest, panels: Sequence[Panel]) -> str:
    """Return a table with a row for each arm, in blocks by population and measure."""
    lines = [
        f"% fedrac table, format version {LATEX_FORMAT_VERSION}.",
        r"% It needs \usepackage{booktabs}, and for some math in labels amsmath and amssymb.",
        "% Means have plain 95% intervals. Those of the paired differences hold together at 95%,",
        f"% by Bonferroni's correction over {count_verdicts(manifest)} verdicts.",
        r"\begin{tabular}{lrrlrl}",
        r"\toprule",
        _row(*HEADS),
        *(
            line
            for panel in panels
            for measure in manifest.reporting.judged
            for line in _block(panel, measure, manifest.reporting.margin)
        ),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _block(panel: Panel, measure: str, margin: float | None) -> Iterator[str]:
    title = f"{for_latex(panel.title)}: {MEASURES[measure].lower()}"
    if margin:
        title += f", with a margin of ${margin:g}$"
    yield r"\midrule"
    yield _row(rf"\multicolumn{{{len(HEADS)}}}{{l}}{{\emph{{{title}}}}}")
    pairs = {pair.outcome: pair for pair in panel.comparisons}
    for outcome in panel.outcomes:
        yield _row(*_own(outcome, measure), *_against(pair := pairs.get(outcome), measure))
        if pair and pair.caveat:
            note = rf"\footnotesize Caveat: {for_latex(pair.caveat)}"
            yield _row("", rf"\multicolumn{{{len(HEADS) - 1}}}{{p{{28em}}}}{{{note}}}")


def _own(outcome: ArmResults, measure: str) -> list[str]:
    mean = outcome.interval(measure)
    planned = len(outcome.results)
    seeds = f"{mean.seeds} of {planned}" if mean.seeds < planned else str(planned)
    return [for_latex(outcome.name), seeds, _interval(mean)]


def _against(pair: Comparison | None, measure: str) -> list[str]:
    if pair is None:
        return ["", "", ""]
    difference = pair.differences[measure]
    against = for_latex(pair.against)
    if difference.seeds < len(pair.outcome.results):
        against += f", on {difference.seeds} of the seeds"
    return [against, _interval(difference, signed=True), pair.judgements[measure].conclusion]


def _interval(interval: Interval, signed: bool = False) -> str:
    mean, low, high = (_number(value, signed) for value in interval[:3])
    return f"{mean} [{low}, {high}]" if interval.bounded else mean


def _number(value: float, signed: bool) -> str:
    if (text := number(value, signed)) == MISSING:
        return "--"
    digits, _, power = text.replace("−", "-").replace(",", "{,}").partition("e")
    return rf"${digits} \cdot 10^{{{int(power)}}}$" if power else f"${digits}$"


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
