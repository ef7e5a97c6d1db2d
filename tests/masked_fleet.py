"""A fleet with the real coordinator and the real masks, whose sites make their reports up."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Failure, FailureCode
from fedrac.federation.server.availability import Availability, Membership
from fedrac.privacy.masking import Masking
from fedrac.runs.serve import coordinate
from fedrac.sites.roster import open_identity

ACTION = {"kind": "Box", "shape": [1], "low": [-1.0], "high": [1.0], "dtype": "float32"}
SPACES = Spaces({"kind": "Box", "shape": [2]}, ACTION)
STEPS = 8


def report_of(task, value, episodes=2):
    """Return a report whose readings and returns lie round `value`."""
    samples = value + np.tile([[-1.0, -1.0], [1.0, 1.0]], (STEPS // 2, 1))
    return task.answer(
        steps=STEPS,
        changes={name: np.ones_like(task.weights[name]) for name in task.networks},
        statistics=Statistics(Moments.of(samples), Moments.of(samples[:, 0])),
        metrics={"return": float(value), "episodes": float(episodes), "kl": 0.01},
        returns=(float(value),) * episodes if task.kind in ("evaluate", "score") else (),
        spaces=SPACES,
    )


class MaskedFleet(Availability):
    """A backend, and its attendance.

    Attributes:
        opened: Each set of sites whose masks the coordinator could take off, whether it did or not.
        fault: Gives a task's outcome in place of the site's, or None.
    """

    def __init__(self, folder, sites, **tables):
        self.folder, self.founders, self.size = folder, sites, sites
        self.availability, self.revoked, self.absent = self, set(), set()
        self.opened, self.fault, self.answer = [], lambda task: None, self._own_number
        base = {
            "population": {"clients": sites},
            "federation": {"rounds": 3},
            "ppo": {"steps": STEPS, "actor_hidden": [2], "critic_hidden": [2]},
            "evaluation": {"every": 1, "episodes": 2, "references": []},
            "privacy": {"secure_aggregation": True},
            "sites": {"deadline": 0.001},
        }
        self.config = Config(**{name: base[name] | tables.get(name, {}) for name in base})
        self.masking = Masking(self.config)

    def run(self, callback=None):
        """Start the run, or carry it on."""
        self.folder.mkdir(exist_ok=True)
        open_identity(self.folder)
        return coordinate(self.config, self.folder, lambda *_: nullcontext(self), callback, False)

    def membership(self):
        settings = {"clients": self.size, "added": self.size - self.founders}
        settings["revoked"] = sorted(self.revoked)
        return Membership(
            {f"population.{k}": x for k, x in settings.items()}, frozenset(self.absent)
        )

    def __call__(self, tasks):
        outcomes = list(map(self._outcome, tasks))
        masked = {each.client for each in outcomes if not isinstance(each, Failure)}
        asked = {tuple(sorted(task.payloads)) for task in tasks if task.step == "mask"}
        self.opened += [sites for sites in sorted(asked) if masked.issuperset(sites)]
        return [self._as_received(*pair) for pair in zip(tasks, outcomes, strict=True)]

    def _outcome(self, task):
        if task.client in self.revoked:
            return Failure(task.client, "revoked", code=FailureCode.REVOKED, absent=True)
        if task.client in self.absent:
            return Failure(task.client, "away", absent=True)
        return self.masking(task, self.answer)

    def _as_received(self, task, outcome):
        return (task.step and self.fault(task)) or outcome

    def _own_number(self, task):
        report = report_of(task, task.client / 10)
        return replace(report, metrics=report.metrics | {"early_terminations": task.client % 2})


def singled_out(sums, sites):
    """Return the sites that some combination of the `sums` tells of, with at most one other.

    Such a combination is a vector in the matrix's row space that is zero for all other sites.
    There is one exactly where leaving those sites' columns out lowers the rank.
    """
    matrix = np.array([[site in each for site in range(sites)] for each in set(map(tuple, sums))])
    rank = np.linalg.matrix_rank(matrix)
    pairs = [{a, b} for a in range(sites) for b in range(a + 1)]
    return [
        pair
        for pair in pairs
        if np.linalg.matrix_rank(np.delete(matrix, list(pair), axis=1)) < rank
    ]
