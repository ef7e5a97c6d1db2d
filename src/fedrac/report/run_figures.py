"""The figures of one run. Each is None if the run recorded nothing for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fedrac.federation.server.records import Record
from fedrac.population.params import shown
from fedrac.report.drawing import (
    COLOURS,
    MUTED,
    WIDTH,
    add_legend,
    count_along_x,
    fitted,
    space_ticks,
)

Chart = tuple[str, Mapping[str, str]]  # a title, and the legend's words for each metric

LEARNING: list[Chart] = [
    ("Mean return", {"eval_return": "evaluation", "train_return": "training episodes"}),
    ("Worst client's return", {"eval_worst": ""}),
]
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

MAX_PANELS = 12
MAX_CATEGORIES = 30
MAX_MARKED_POINTS = 40
LOG_RATIO = 100  # values that span this factor get a logarithmic axis


def draw_charts(records: Sequence[Record], charts: Sequence[Chart], height: float) -> Figure | None:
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
        axes.set_title(title)
        count_along_x(axes, "round")
        if any(drawn):
            add_legend(axes, list(drawn.values()), list(drawn), loc="best")
    return figure


def draw_clients(clients: Sequence[Mapping[str, Any]]) -> Figure | None:
    """A panel for each parameter that differs between clients, or else one by their numbers."""
    if not clients:
        return None
    returns = np.array([client["return"] for client in clients], float)
    columns = {name: values for name, values in _parameters(clients).items() if _drawable(values)}
    columns = dict(list(columns.items())[:MAX_PANELS])
    longest = max((len(set(v)) for v in columns.values() if isinstance(v[0], str)), default=0)
    figure, panels = _panels(len(columns) or 1, max(3.2, 0.9 + 0.22 * longest))
    dots = {"s": 26 if len(clients) < 300 else 7, "color": COLOURS[0], "alpha": 0.75, "lw": 0}
    for axes, (name, values) in zip(panels, columns.items(), strict=False):
        (_by_category if isinstance(values[0], str) else _by_number)(axes, values, returns, dots)
        axes.set_title(fitted(f"By {name}", 34))
    if not columns:
        _by_number(panels[0], [client["id"] for client in clients], returns, dots, may_log=False)
        count_along_x(panels[0], "client")
    return figure


def _series(records: Sequence[Record], name: str) -> np.ndarray:
    return np.array([(r["round"], r[name]) for r in records if _is_number(r.get(name))], float)


def _look(name: str, place: int, points: int) -> dict[str, Any]:
    marker = "o" if points <= MAX_MARKED_POINTS else ""
    if name == "train_return":
        return {"color": "#9aa4b2", "lw": 1, "zorder": 1.5, "marker": marker, "markersize": 2}
    return {"color": COLOURS[place], "marker": marker, "markersize": 3.5}


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, rows * height))
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _parameters(clients: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each as all numbers, or as all text."""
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


def _by_number(
    axes: Axes, values: Sequence[float], returns: np.ndarray, dots: Any, may_log: bool = True
) -> None:
    axes.scatter(values, returns, **dots)
    axes.axhline(returns.mean(), color=MUTED, lw=1, ls="--")
    axes.set_ylabel("return")
    space_ticks(axes)
    # A uniform draw from near zero also spans a wide ratio, but its median is not low.
    if may_log and 0 < min(values) * LOG_RATIO <= max(values) > 5 * np.median(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=4))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())


def _by_category(axes: Axes, values: Sequence[str], returns: np.ndarray, dots: Any) -> None:
    ranked = sorted(set(values), key=lambda v: (returns[[v == w for w in values]].mean(), v))
    axes.scatter(returns, [ranked.index(value) for value in values], **dots)
    axes.axvline(returns.mean(), color=MUTED, lw=1, ls="--")
    axes.set_yticks(range(len(ranked)), [fitted(value, 24, 1) for value in ranked])
    axes.set(xlabel="return", ylim=(-0.6, len(ranked) - 0.4))
    space_ticks(axes)
