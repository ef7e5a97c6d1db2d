"""Write a study's tables, figures and page, from whatever its runs have finished."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrac.core.files import write_whole
from fedrac.report.drawing import house_style, render
from fedrac.report.pages import fill
from fedrac.study.figures import draw_panel
from fedrac.study.findings import Panel, count_verdicts, find
from fedrac.study.folder import Arm, StudyFolder
from fedrac.study.results import MEASURES, read_results
from fedrac.study.statistics import verdict
from fedrac.study.tables import DIFFERENCE_COLUMNS, Row, difference_rows, summary_rows, to_csv

FIGURE_FILE = re.compile(r"\d+-(differences|curves|scores)(-\d+)?\.(png|pdf)")


@dataclass(frozen=True)
class Study:
    """A study's folder, with the rows of its summary.csv and its differences.csv as dicts."""

    folder: Path
    summary: list[Row]
    differences: list[Row]


def write_outputs(folder: StudyFolder) -> Study:
    """It takes no lock, so that a study can be read while it runs."""
    manifest = folder.read_manifest()
    results = read_results(folder, manifest)
    panels = find(manifest, results)
    summary = summary_rows(manifest, results)
    differences = difference_rows(panels, count_verdicts(manifest))
    write_whole(folder.summary, to_csv(list(summary[0]), summary))
    write_whole(folder.differences, to_csv(DIFFERENCE_COLUMNS, differences))
    common, varied = _split_settings(manifest.arms)
    page = fill(
        "study.html",
        title=manifest.name,
        study=manifest,
        panels=list(zip(panels, _write_figures(folder.figures, panels), strict=True)),
        runs=Counter(row["status"] for row in summary),
        verdicts=Counter(row["verdict"] for row in differences),
        verdict=verdict,
        measures=MEASURES,
        common=common,
        varied=varied,
    )
    write_whole(folder.report, page)
    return Study(folder.path, summary, differences)


def _write_figures(folder: Path, panels: Sequence[Panel]) -> list[dict[str, list[bytes]]]:
    """For each panel, its PNGs by kind. Files are named by number, and never by a user's label."""
    folder.mkdir(exist_ok=True)
    stale = {file for file in folder.iterdir() if FIGURE_FILE.fullmatch(file.name)}
    pictures: list[dict[str, list[bytes]]] = [defaultdict(list) for _ in panels]
    with house_style():
        for number, (panel, own) in enumerate(zip(panels, pictures, strict=True), start=1):
            for kind, figure in draw_panel(panel):
                own[kind].append(render(figure))
                stem = f"{number}-{kind}" + (f"-{len(own[kind])}" if own[kind][1:] else "")
                for suffix, content in (("png", own[kind][-1]), ("pdf", render(figure, "pdf"))):
                    write_whole(file := folder / f"{stem}.{suffix}", content)
                    stale.discard(file)
    for file in stale:
        file.unlink(missing_ok=True)
    return pictures


def _split_settings(arms: Sequence[Arm]) -> tuple[dict[str, Any], list[str]]:
    """The settings that all arms share, and the names of the others."""
    names = dict.fromkeys(name for arm in arms for name in arm.settings)
    varied = [n for n in names if len({json.dumps(arm.settings.get(n)) for arm in arms}) > 1]
    return {name: value for name, value in arms[0].settings.items() if name not in varied}, varied
