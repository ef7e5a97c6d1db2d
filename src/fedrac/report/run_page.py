"""The report of one run, finished or not. A figure is left out if nothing was recorded for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fedrac.config import Config
from fedrac.config.sources import to_table
from fedrac.core.errors import BadInput
from fedrac.core.terminal import duration
from fedrac.federation.server.records import Record
from fedrac.population.clients import client_name, show_params, shown
from fedrac.report import safety, verdicts
from fedrac.report.drawing import (
    COLOURS,
    INK,
    MUTED,
    WIDTH,
    add_legend,
    count_along_x,
    fitted,
    house_style,
    render,
    space_ticks,
)
from fedrac.report.pages import check_page, coverage_of, fill, write_page
from fedrac.report.verdicts import privacy_in_words
from fedrac.store.best import reaches_target, read_best_evaluation, stops_early
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics
from fedrac.store.provenance import read_stages
from fedrac.store.site import as_a_runs, read_site_record
from fedrac.store.steps import read_steps, steps_in_words
from fedrac.store.warnings import read_warnings

LISTED_CLIENTS = 200

Chart = tuple[str, Mapping[str, str]]  # a title, and the legend's words for each metric

LEARNING: list[Chart] = [
    (
        "Mean return",
        {
            "eval_return": "evaluation",
            "held_out_return": "held-out clients",
            "train_return": "training episodes",
        },
    ),
    ("Worst client's return", {"eval_worst": "", "held_out_worst": "held-out clients"}),
]
EPISODES: list[Chart] = [
    (
        "Episode length, in steps",
        {"eval_episode_length": "evaluation", "episode_length": "training"},
    ),
    (
        "Share of episodes that terminate early",
        {"eval_early_terminations": "evaluation", "early_terminations": "training"},
    ),
]
IN_TRAINING = ("episode_length", "early_terminations")
DASHES = {"controller": "--", "untrained": "-.", "random": ":", "limit": "--"}
UPDATES: list[Chart] = [
    ("KL divergence of an update", {"kl": ""}),
    ("Critic: explained variance", {"explained_variance": ""}),
    ("Critic: loss", {"critic_loss": ""}),
    ("Temperature", {"temperature": ""}),
    ("Multiplier of a limit", {"multiplier": ""}),
]
DIAGNOSTICS: list[Chart] = [
    ("κ: how far critics differ", {"kappa": ""}),
    ("Ω", {"omega": ""}),
    ("Agreement: cosine between updates", {"agreement": ""}),
    (
        "Critic error",
        {
            "critic_error_local": "own, to eq. 7",
            "critic_error_federation": "own, to eq. 8",
            "global_critic_error_local": "global, to eq. 7",
            "global_critic_error_federation": "global, to eq. 8",
        },
    ),
]

ERROR_BARS: dict[str, Any] = {"color": MUTED, "lw": 0.8, "alpha": 0.6, "zorder": 0.9}

MAX_PANELS = 12
MAX_CATEGORIES = 30
MAX_MARKED_POINTS = 40
LOG_RATIO = 100  # values that span this factor get a logarithmic axis


@dataclass
class Absence:
    """How often a client was left out, and the latest cause."""

    rounds: list[int] = field(default_factory=list)
    evaluations: int = 0
    cause: str = ""


def write_run_report(path: Path) -> Path:
    """Write the report.html of the run in `path`, finished or not, and return its path."""
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise BadInput(f"{path} holds no run and no study. Give the folder that --out named.")
    config = folder.read_config()
    records = list(read_metrics(path))
    if is_site := read_site_record(path) is not None:
        records = list(as_a_runs(records))
    check_page(folder.report)
    latest = folder.read_evaluation()
    best = read_best_evaluation(folder)
    evaluation = best if best and folder.keeps_best() else latest
    clients = verdicts.in_order(evaluation) if evaluation else []
    rounds = records[-1]["round"] if records else 0
    levels = {"eval_return": evaluation.get("references", {})} if evaluation else {}
    levels |= _limit_levels(config, evaluation)
    with house_style():
        drawn = {
            "learning": draw_charts(records, LEARNING, 3.4, levels),
            "episodes": draw_charts(records, EPISODES, 2.7),
            "tallies": draw_charts(records, _tally_charts(config), 2.7, levels),
            "updates": draw_charts(records, UPDATES, 2.7),
            "diagnostics": draw_charts(records, DIAGNOSTICS, 2.7),
            "clients": draw_clients(clients),
        }
        pictures = {name: figure and render(figure) for name, figure in drawn.items()}
    page = fill(
        "run.html",
        title=path.resolve().name,
        folder=folder,
        is_site=is_site,
        config=config,
        settings=to_table(config),
        rounds=rounds,
        best=best,
        latest=latest,
        warnings=read_warnings(folder),
        imitation=folder.read_imitation(config),
        stopped=stops_early(config, rounds, best),
        reached_target=reaches_target(config, best),
        verdicts=verdicts,
        safety=safety,
        privacy=privacy_in_words(config, records),
        names=_names(folder, config),
        steps=records[-1].get("env_steps", 0) if records else 0,
        all_steps=steps_in_words(config, read_steps(folder).values()),
        traffic=_total(records, "bytes_up", "bytes_down"),
        time=duration(_total(records, "seconds", "eval_seconds")),
        evaluation=evaluation,
        coverage=coverage_of(evaluation),
        stages=read_stages(path),
        clients=clients,
        absences=absences(records),
        listed=LISTED_CLIENTS,
        pictures=pictures,
        show_params=show_params,
    )
    write_page(folder.report, page, folder.is_private)
    return folder.report


def absences(records: Sequence[Record]) -> dict[int, Absence]:
    """Return each client's absences, with the most often absent client first."""
    found: dict[int, Absence] = {}
    for record in records:
        for entry in record.get("left_out") or ():
            absence = found.setdefault(entry["client"], Absence())
            absence.rounds.append(record["round"])
            absence.cause = entry["cause"]
        for entry in record.get("eval_left_out") or ():
            absence = found.setdefault(entry["client"], Absence())
            absence.evaluations += 1
            absence.cause = entry["cause"]
    return dict(sorted(found.items(), key=lambda pair: (-len(pair[1].rounds), pair[0])))


def _tally_charts(config: Config) -> list[Chart]:
    return [
        (fitted(name, 34), {f"eval_{name}": "evaluation", f"train_{name}": "training episodes"})
        for name in config.safety.limited
    ]


def _limit_levels(config: Config, evaluation: Any) -> dict[str, dict[str, float]]:
    """Return each limit as a level for its chart. The controller's is that of the whole fleet."""
    compared = (evaluation or {}).get("comparisons", {}).get("controller", {}).get("tallies", {})
    levels = {}
    for name, limit in config.safety.limits.items():
        if limit != "controller":
            levels[f"eval_{name}"] = {"limit": limit}
        elif name in compared:
            levels[f"eval_{name}"] = {"controller": compared[name]["controller"]}
    return levels


def _names(folder: RunFolder, config: Config) -> dict[int, str]:
    """Return the names that the user gave, also of the clients that no evaluation has scored."""
    if not (
        (config.population.name_column or config.population.names) and folder.clients.is_file()
    ):
        return {}
    clients = enumerate(folder.read_clients().clients)
    return {client: client_name(config.population, client, params) for client, params in clients}


def _total(records: Sequence[Record], *names: str) -> float:
    return sum(record.get(name) or 0 for record in records for name in names)


def draw_charts(
    records: Sequence[Record],
    charts: Sequence[Chart],
    height: float,
    levels: Mapping[str, Mapping[str, float]] | None = None,
) -> Figure | None:
    """Return a panel for each chart that has data. `levels` has each metric's references."""
    series = {name: _series(records, name) for _, lines in charts for name in lines}
    charts = [chart for chart in charts if any(series[name].size for name in chart[1])]
    if not charts:
        return None
    figure, panels = _panels(len(charts), height)
    for axes, (title, lines) in zip(panels, charts, strict=True):
        drawn = {}
        for place, (name, words) in enumerate(lines.items()):
            if series[name].size:
                look = _look(name, place, len(series[name]))
                [drawn[words]] = axes.plot(*series[name].T, **look)
                for reference, level in (levels or {}).get(name, {}).items():
                    drawn[reference] = axes.axhline(level, color=INK, lw=1, ls=DASHES[reference])
        axes.set_title(title)
        count_along_x(axes, "round")
        if drawn := {words: line for words, line in drawn.items() if words}:
            add_legend(axes, list(drawn.values()), list(drawn), loc="best")
    return figure


def draw_clients(clients: Sequence[Mapping[str, Any]]) -> Figure | None:
    """Return a panel for each parameter that differs between clients, or one by their numbers.

    Categories keep the order in which they come in `clients`.
    """
    if not clients:
        return None
    scores = _scores(clients)
    columns = {name: values for name, values in _parameters(clients).items() if _drawable(values)}
    columns = dict(list(columns.items())[:MAX_PANELS])
    longest = max((len(set(v)) for v in columns.values() if isinstance(v[0], str)), default=0)
    figure, panels = _panels(len(columns) or 1, max(3.2, 0.9 + 0.22 * longest))
    for axes, (name, values) in zip(panels, columns.items(), strict=False):
        (_by_category if isinstance(values[0], str) else _by_number)(axes, values, scores)
        axes.set_title(fitted(f"By {name}", 34))
    if not columns:
        _by_number(panels[0], [client["id"] for client in clients], scores, may_log=False)
        count_along_x(panels[0], "client")
    return figure


class _Scores(NamedTuple):
    returns: np.ndarray
    errors: np.ndarray
    held_out: np.ndarray  # a mask


def _scores(clients: Sequence[Mapping[str, Any]]) -> _Scores:
    return _Scores(
        np.array([client["return"] for client in clients], float),
        np.array([client.get("stderr") or 0 for client in clients], float),
        np.array([client.get("held_out", False) for client in clients]),
    )


def _dots(scores: _Scores) -> dict[str, Any]:
    colours = np.where(scores.held_out, COLOURS[1], COLOURS[0])
    return {"s": 26 if len(colours) < 300 else 7, "c": colours, "alpha": 0.75, "lw": 0}


def _series(records: Sequence[Record], name: str) -> np.ndarray:
    return np.array([(r["round"], r[name]) for r in records if _is_number(r.get(name))], float)


def _look(name: str, place: int, points: int) -> dict[str, Any]:
    marker = "o" if points <= MAX_MARKED_POINTS else ""
    if name in IN_TRAINING or name.startswith("train_"):
        return {"color": "#9aa4b2", "lw": 1, "zorder": 1.5, "marker": marker, "markersize": 2}
    return {"color": COLOURS[place], "marker": marker, "markersize": 3.5}


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, rows * height))
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _parameters(clients: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return each parameter's values, as all numbers or as all text."""
    columns = {}
    for name in dict.fromkeys(name for client in clients for name in client["params"]):
        values = [client["params"].get(name) for client in clients]
        numeric = all(map(_is_number, values))
        columns[name] = values if numeric else [shown(name, value) for value in values]
    return columns


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _drawable(values: Sequence[Any]) -> bool:
    kinds = len(set(values))
    return kinds > 1 and (kinds <= MAX_CATEGORIES or not isinstance(values[0], str))


def _by_number(axes: Axes, values: Sequence[float], scores: _Scores, may_log: bool = True) -> None:
    returns, errors, held_out = scores
    axes.scatter(values, returns, **_dots(scores))
    axes.vlines(values, returns - errors, returns + errors, **ERROR_BARS)
    if not held_out.all():
        axes.axhline(returns[~held_out].mean(), color=MUTED, lw=1, ls="--")
    axes.set_ylabel("return")
    space_ticks(axes)
    # A uniform draw from near zero also spans a wide ratio, but its median is not low.
    if may_log and 0 < min(values) * LOG_RATIO <= max(values) > 5 * np.median(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=4))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())


def _by_category(axes: Axes, values: Sequence[str], scores: _Scores) -> None:
    returns, errors, held_out = scores
    categories = list(dict.fromkeys(values))
    places = [categories.index(value) for value in values]
    axes.scatter(returns, places, **_dots(scores))
    axes.hlines(places, returns - errors, returns + errors, **ERROR_BARS)
    if not held_out.all():
        axes.axvline(returns[~held_out].mean(), color=MUTED, lw=1, ls="--")
    axes.set_yticks(range(len(categories)), [fitted(value, 24, 1) for value in categories])
    axes.set(xlabel="return", ylim=(-0.6, len(categories) - 0.4))
    space_ticks(axes)
