"""A site names its own controller, and nothing random is scored there unless it asks."""

import pytest
from helpers import TESTS

from fedrac.store.folder import RunFolder


def test_each_site_decides_what_is_scored_on_it(world):
    (world.folder / "tanks.py").write_text((TESTS / "tanks.py").read_text())
    run = world.serve(2, {"federation.rounds": 1, "evaluation.episodes": 2})
    sites = [
        world.join(
            0, "--env=tanks:Tank", "--kwarg=gain=3.0", "--controller=tanks:offset", "--allow-random"
        ),
        world.join(1, "--env=tanks:Tank", "--score-random"),
    ]
    for site in sites:
        site.ends()
    careful, bold = RunFolder(run.result(200).folder).read_evaluation()["clients"]
    assert careful["references"] == {"controller": pytest.approx(-10)}
    assert bold["references"].keys() == {"random", "untrained"}
    assert careful["stderr"] > 0
