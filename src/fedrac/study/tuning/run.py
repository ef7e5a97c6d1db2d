"""Tune a run's settings: search, confirm the winner, and write the outcome's table and page."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fedrac.config import Config
from fedrac.config.layers import Table, nested, overlay
from fedrac.config.sources import to_table, to_toml
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.terminal import each_warning_once
from fedrac.report import drawing
from fedrac.report.pages import fill
from fedrac.store.folder import RunFolder, locked
from fedrac.study.arms import as_text, variant_of
from fedrac.study.folder import OwnFiles, StudyFolder, has_signature
from fedrac.study.run import run_study
from fedrac.study.spec import MEASURES, Design, Spec, StudySource, read_spec, with_stored_learner
from fedrac.study.tables import to_csv
from fedrac.study.tuning.search import Runner, Search, Trial, retry_if_lost, winner_of
from fedrac.study.tuning.space import Space, Tuning, check_tunable, default_space, read_tuning

MAX_TRIALS = 10_000

ACROSS = 3


@dataclass(frozen=True)
class Tuned:
    """The outcome of a search.

    Attributes:
        folder: Holds best.toml, report.html and trials.csv.
        settings: The winner's, by dotted name.
        difference: The winner against the starting settings on fresh seeds, as a row of a
            study's differences.csv.
        kept: Whether best.toml has the winner's settings. If not, it has the starting ones.
    """

    folder: Path
    settings: Table
    difference: dict[str, Any]
    kept: bool


def tune(
    source: StudySource,
    out: str | os.PathLike[str],
    *,
    trials: int = 24,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Tuned:
    """Search for better settings with Optuna, and confirm the winner on fresh seeds.

    Args:
        source: A preset's name, a settings file, a dict shaped like one, or a Config.
        out: The search's folder. Runs that it holds already are reused.
        trials: How many settings to try, in all.
        settings: Overrides by dotted name, such as "tune.measure". What they set is not searched.
        workers: How many runs at a time. By default, one for each core.
        progress: Whether to show the rounds done.
    """
    if not (isinstance(trials, int) and 1 <= trials <= MAX_TRIALS):
        raise BadInput(f"trials is {trials!r:.80}, but it should be from 1 to {MAX_TRIALS:,}.")
    folder = Path(out)
    spec, tuning = _read(with_stored_learner(read_spec(source, settings), Path(out, "trials")))
    if RunFolder(folder).holds_a_run():
        raise BadInput(f"{folder} holds a single run. Choose another folder for the search.")
    confirmation = StudyFolder(folder / "confirmation")
    runner = Runner(folder, workers, progress)
    with each_warning_once():
        search = Search(spec, tuning, folder / "trials", runner)
        check_tunable(search.start, tuning)
        files = _claim_outputs(folder)
        confirmation.claim_outputs()
        with locked(folder):
            tried: list[Trial] = []
            while len(tried) < trials:
                tried += search.wave(min(tuning.wave, trials - len(tried)))
                _require_a_score(tried)
            winner = winner_of(tried)
            difference = _confirm(search, winner, confirmation, workers, progress)
            kept = _has_won(difference, tuning)
            best = variant_of(spec, {}, spec.overrides | (winner.settings if kept else {})).config
            # As a run's config.toml, it says what was derived, so that nothing else is again.
            files.write(folder / "best.toml", to_toml(to_table(best) | {"derived": best.derived}))
            write_page(files, spec.name, tuning, tried, winner, difference, kept, runner.warnings)
    return Tuned(folder, winner.settings, difference, kept)


def _claim_outputs(folder: Path) -> OwnFiles:
    """Return the writer of the search's outputs. Raise BadInput if a user's file is in the way."""
    files = OwnFiles(folder)
    outputs = [folder / name for name in ("trials.csv", "best.toml", "report.html")]
    if (folder / "trials").is_file():
        raise BadInput(f"{folder / 'trials'} has to be a folder. Move that file away.")
    if has_signature(outputs[0]):
        files.adopt(outputs)
    files.check(outputs)
    return files


def _has_won(difference: dict[str, Any], tuning: Tuning) -> bool:
    """Return whether the winner was fairly ahead of the start, on all of the fresh seeds."""
    is_flattered = "arm" in (difference.get("flattered") or "")
    is_whole = difference["seeds"] == tuning.seeds
    return bool(is_whole and not is_flattered and difference["difference"] > 0)


def _read(spec: Spec) -> tuple[Spec, Tuning]:
    if spec.design != Design():
        raise BadInput("tune takes one run's settings, and no [study] table.")
    own = {} if isinstance(spec.settings, Config) else {"tune": spec.settings.pop("tune", {})}
    above = {key: value for key, value in spec.overrides.items() if key.startswith("tune.")}
    fixed = {key: value for key, value in spec.overrides.items() if key not in above}
    tuning = read_tuning(overlay(own, nested(above)).get("tune", {}))
    if twice := sorted(fixed.keys() & tuning.space.keys()):
        raise BadInput(f"{twice[0]} is both set and in tune.space. Keep one.")
    if spec.config(fixed).safety.limits:
        raise BadInput(
            "tune chooses by the return alone, so it does not work with safety.limits. "
            "Compare settings in a study, whose runs keep their tallies."
        )
    usual = {
        key: draw for key, draw in default_space(spec.config(fixed)).items() if key not in fixed
    }
    return replace(spec, overrides=fixed), tuning.model_copy(
        update={"space": tuning.space or usual}
    )


def _require_a_score(tried: Sequence[Trial]) -> None:
    """Raise if the whole first wave has failed, as the settings are then to blame."""
    if not any(trial.status == "done" for trial in tried):
        failed = [trial for trial in tried if trial.status == "failed"]
        error = RunFailed if any(trial.folder for trial in tried) else BadInput
        raise error(
            f"No trial of the first wave finished. Trial {failed[0].number}: {failed[0].error}"
        )


def _confirm(
    search: Search, winner: Trial, folder: StudyFolder, workers: int | None, progress: bool
) -> dict[str, Any]:
    """Compare the winner with the start on other seeds, since its own score is the luckiest."""
    spec = search.spec
    tuning = search.tuning
    first = search.start.seed + 1
    design = {
        "study.seeds": list(range(first, first + tuning.seeds)),
        "study.primary": tuning.measure,
        "study.arms": [{"name": "start"}, {"name": "tuned", **winner.settings}],
    }
    start = spec.config(spec.overrides)
    if winner.folder == variant_of(spec, {}, spec.overrides).identity:
        return {"seeds": 0, "difference": 0.0, "low": None, "high": None, "conclusion": "the same"}
    arms = folder.read_manifest().arms if folder.manifest.exists() else []
    for arm in arms:
        for run in arm.runs:
            retry_if_lost(folder.runs / run)
    study = run_study(start, folder.path, settings=design, workers=workers, progress=progress)
    return next(row for row in study.differences if row["measure"] == tuning.measure)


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
