"""Write a study's tables, figures and page, from whatever its runs have finished."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrac.report.drawing import house_style, render
from fedrac.report.pages import fill
from fedrac.study import tables
from fedrac.study.figures import draw_panel
from fedrac.study.findings import Panel, find
from fedrac.study.folder import Arm, OwnFiles, StudyFolder
from fedrac.study.latex import to_latex
from fedrac.study.results import read_results
from fedrac.study.spec import MEASURES, Reporting
from fedrac.study.tables import Row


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
