import itertools

import numpy as np
import pytest

from fedrac.report.drawing import add_legend, house_style, render
from fedrac.report.run_page import DIAGNOSTICS, UPDATES, draw_charts, draw_clients


@pytest.fixture(autouse=True)
def style():
    with house_style():
        yield


def clients_with(*params):
    return [{"id": n, "params": own, "return": 10.0 * n} for n, own in enumerate(params)]


def points(axes):
    return axes.collections[0].get_offsets().tolist()


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def test_only_the_metrics_that_were_recorded_are_drawn():
    records = [
        {"round": 1, "kappa": 0.5, "omega": None, "critic_error_local": 2.0},
        {"round": 2},
        {"round": 3, "kappa": 0.25, "critic_error_federation": 1.0},
    ]
    figure = draw_charts(records, DIAGNOSTICS, 3)
    kappa, errors = figure.axes
    assert titles(figure) == ["κ: how far critics differ", "Critic error"]
    assert kappa.lines[0].get_xydata().tolist() == [[1, 0.5], [3, 0.25]]
    assert [text.get_text() for text in errors.get_legend().get_texts()] == [
        "own, to eq. 7",
        "own, to eq. 8",
    ]
    assert draw_charts(records, UPDATES, 3) is None


def test_each_parameter_that_varies_gets_a_panel_of_its_kind():
    figure = draw_clients(
        clients_with(
            {"g": 9.8, "map": "/maps/b.osm.gz", "wet": True, "same": 1},
            {"g": 1.6, "map": "/maps/a.osm", "wet": False, "same": 1},
        )
    )
    gravity, maps, wet = figure.axes
    assert titles(figure) == ["By g", "By map", "By wet"]
    assert points(gravity) == [[9.8, 0], [1.6, 10]]
    assert points(maps) == [[0, 0], [10, 1]]
    assert [label.get_text() for label in maps.get_yticklabels()] == ["b", "a"]
    assert [label.get_text() for label in wet.get_yticklabels()] == ["True", "False"]


def test_clients_without_parameters_are_drawn_by_number():
    [axes] = draw_clients(clients_with({}, {}, {})).axes
    assert (axes.get_xlabel(), points(axes)) == ("client", [[0, 0], [1, 10], [2, 20]])


@pytest.mark.parametrize(("spaced", "scale"), [(np.geomspace, "log"), (np.linspace, "linear")])
def test_the_axis_follows_how_the_values_are_spread(spaced, scale):
    [axes] = draw_clients(clients_with(*({"k": k} for k in spaced(0.001, 10, 9).tolist()))).axes
    assert axes.get_xscale() == scale


def test_awkward_words_are_drawn_as_they_are():
    words = ["_hidden", r"$\frac{$"]
    figure = draw_clients(clients_with(*({"$x^$": word} for word in [*words, "旺角\0"])))
    [axes] = figure.axes
    add_legend(axes, 2 * axes.lines[:1], words)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == words
    assert render(figure).startswith(b"\x89PNG")


@pytest.mark.parametrize("scale", [1e5, -1e5, 1e-5])
def test_long_tick_labels_do_not_overlap(scale):
    clients = [
        {"id": n, "return": scale * (3 + n / 7)}
        | {"params": {"name": f"the depot in the far north {n}", "mass": scale * (n + 20), "k": n}}
        for n in range(6)
    ]
    render(figure := draw_clients(clients))
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert len(boxes) > 1 and all(a.x1 + 3 < b.x0 for a, b in itertools.pairwise(boxes))
