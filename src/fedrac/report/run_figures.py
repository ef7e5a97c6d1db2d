"""The figures of one run. Each is None if the run recorded nothing for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fedrac.federation.server.records import Record
from fedrac.population.clients import shown
from fedrac.report.drawing import (
    COLOURS,
    INK,
    MUTED,
    WIDTH,
    add_legend,
    count_along_x,
    fitted,
    space_ticks,
)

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
IN_TRAINING = ("train_return", "episode_length", "early_terminations")
DASHES = {"controller": "--", "untrained": "-.", "random": ":"}
UPDATES: list[Chart] = [
    ("KL divergence of an update", {"kl": ""}),
    ("Critic: explained variance", {"explained_variance": ""}),
    ("Critic: loss", {"critic_loss": ""}),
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
    if name in IN_TRAINING:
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
