"""The report of a personalisation: each client's return before and after."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fedrac.config.sources import to_table
from fedrac.population.clients import show_params
from fedrac.report.drawing import COLOURS, MUTED, WIDTH, add_legend, fitted, house_style, render
from fedrac.report.pages import coverage, fill, number, write_page
from fedrac.report.run_page import draw_charts
from fedrac.report.safety import choices_in_words
from fedrac.store.metrics import read_metrics
from fedrac.store.personal import Choice, PersonalFolder, Summary
from fedrac.store.provenance import read_stages
from fedrac.store.warnings import read_warnings

LISTED_CLIENTS = 200
MOST_NAMED = 24
FINE_TUNING = [
    ("Mean return of training episodes", {"train_return": ""}),
    ("KL divergence of an update", {"kl": ""}),
]


def write_personal_report(folder: PersonalFolder) -> Path:
    """Write a finished personalisation's report.html, and return its path."""
    record = folder.read_finished()
    assert record.summary
    config = folder.tuning.read_config()
    rounds = list(read_metrics(folder.tuning.path))
    clients = sorted(record.clients, key=lambda c: -np.inf if c.before is None else c.before)
    measured = [client for client in clients if client.episodes]
    with house_style():
        drawn = {"clients": _draw(measured), "tuning": draw_charts(rounds, FINE_TUNING, 2.7)}
        pictures = {name: figure and render(figure) for name, figure in drawn.items()}
    page = fill(
        "personal.html",
        title=folder.path.resolve().name,
        record=record,
        gain=gain_in_words(record.summary),
        decisions=list(
            choices_in_words([each.model_dump() for each in record.clients], LISTED_CLIENTS)
        ),
        coverage=coverage([len(measured)], len(clients)),
        clients=clients,
        listed=LISTED_CLIENTS,
        pictures=pictures,
        settings=to_table(config),
        stages=read_stages(folder.tuning.path),
        show_params=show_params,
        warnings=read_warnings(folder.tuning),
    )
    write_page(folder.report, page, folder.tuning.is_private)
    return folder.report


def gain_in_words(summary: Summary) -> str:
    """Describe what personalising has gained, with its interval."""
    if not summary.own:
        return "No fine-tuned policy was clearly better than the shared one."
    gain = f"The mean changes by {number(summary.after - summary.before, signed=True)}"
    if not summary.interval:
        return f"{gain}."
    low, high = (number(end, signed=True) for end in summary.interval)
    return f"{gain} (95% interval {low} to {high})."


def _draw(clients: Sequence[Choice]) -> Figure:
    figure = Figure((WIDTH, 3.8))
    axes = figure.add_subplot()
    places = np.arange(len(clients))
    before, after = np.array([(client.before, client.after) for client in clients], float).T
    own = np.array([c.policy == "own" for c in clients])
    size = 30 if len(clients) < 300 else 7
    axes.vlines(places, before, after, [COLOURS[int(fell)] for fell in after < before], lw=1)
    shared = axes.scatter(places, before, size, "white", edgecolors=MUTED, zorder=2)
    tuned = axes.scatter(places[own], after[own], size, COLOURS[0], zorder=3)
    labels = ["shared policy", "its own, where it has one"]
    add_legend(figure, [shared, tuned], labels, loc="outside upper right", ncols=2)
    named = clients if len(clients) <= MOST_NAMED else []
    names = [fitted(client.name, 18, 1) for client in named]
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set(xlabel="clients, from the lowest return before", ylabel="return")
    return figure
