"""A study's results as CSV, in which a label stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from fedrac.study.findings import Panel
from fedrac.study.folder import Manifest
from fedrac.study.results import MEASURES, Result
from fedrac.study.spec import ARMS
from fedrac.study.statistics import verdict

FORMAT_VERSION = 1
# Also after a semicolon or a line break, where another locale's spreadsheet starts a new cell.
FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")

DIFFERENCE_COLUMNS = (
    *("population", "arm", "baseline", "measure", "seeds"),
    *("difference", "low", "high", "verdict", "comparisons"),
)

Row = dict[str, Any]


def summary_rows(manifest: Manifest, results: Sequence[Sequence[Result]]) -> list[Row]:
    return [
        {
            "population": arm.population,
            "arm": arm.label,
            **{"name" if axis == ARMS else axis: arm.place.get(axis) for axis in manifest.axes},
            "seed": seed,
            "status": result.status,
            **{measure: result.measures.get(measure) for measure in MEASURES},
            **result.spent,
            "folder": f"runs/{run}",
        }
        for arm, row in zip(manifest.arms, results, strict=True)
        for seed, run, result in zip(manifest.seeds, arm.runs, row, strict=True)
    ]


def difference_rows(panels: Sequence[Panel], verdicts: int) -> list[Row]:
    return [
        {
            "population": panel.title,
            "arm": pair.outcome.arm.label,
            "baseline": pair.baseline.arm.label,
            "measure": measure,
            "seeds": difference.seeds,
            "difference": difference.mean if difference.seeds else None,
            "low": difference.low if difference.bounded else None,
            "high": difference.high if difference.bounded else None,
            "verdict": verdict(difference),
            "comparisons": verdicts,
        }
        for panel in panels
        for pair in panel.comparisons
        for measure, difference in pair.differences.items()
    ]


def to_csv(columns: Sequence[str], rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_cell, [*columns, "format_version"]))
    writer.writerows([*(as_cell(row[name]) for name in columns), FORMAT_VERSION] for row in rows)
    return text.getvalue()


def as_cell(value: Any) -> Any:
    """An apostrophe goes before text that would run as a formula."""
    if isinstance(value, str) and not NUMBER.fullmatch(value):
        return FORMULA_START.sub(r"\1'", re.sub(r"\r\n?", "\n", value))
    return value
