"""Keep the parts of a site's networks that its strategy never uploads.

The coordinator sends networks with the first weights in those parts, and is told that they never
change. The site puts its own in their place. It has a small file for each of its rounds, as the
run's best policy may come from any. A file holds the parts after each exchange of that round.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrac.core.arrays import Arrays, load_arrays, prefixed, save_arrays, under
from fedrac.federation.outcomes import Outcome, Report
from fedrac.federation.tasks import PolicyTask, Task, Train
from fedrac.models.networks import Part
from fedrac.sites.protocol import Malformed
from fedrac.store.site import PRIVATE_PARTS_FOLDER

log = logging.getLogger("fedrac")

FORMAT_VERSION = 1

Place = tuple[bool, int]  # as `Train.place_in_round`


class PrivateParts:
    """A site's own parts, each under the name "network/part"."""

    def __init__(self, site_folder: Path, layouts: Mapping[str, Mapping[str, Part]]) -> None:
        self._folder = site_folder / PRIVATE_PARTS_FOLDER
        self._layouts = layouts

    @property
    def exist(self) -> bool:
        """Return whether the site has ever withheld a part."""
        return self._folder.is_dir()

    def put_into(self, task: Task) -> Task:
        """Return `task` with the site's own parts in its networks."""
        if not (isinstance(task, PolicyTask) and task.player == "policy"):
            return task
        committed = self._committed(task.state_version)
        if not isinstance(task, Train):
            return replace(task, weights=self._merged(task.weights, committed))
        for network, names in task.private_parts.items():
            if not self._layouts.get(network, {}).keys() >= set(names):
                raise Malformed("its private parts are not those of the networks")
        so_far = _latest(self._earlier_in_round(task))
        return replace(
            task,
            weights=self._merged(task.weights, committed | so_far),
            round_start_weights=self._merged(task.round_start_weights, committed),
        )

    def withheld(self, task: Task, outcome: Outcome) -> Outcome:
        """Store the private parts that `task` has fitted, and return `outcome` without them."""
        if not (isinstance(task, Train) and task.private_parts and isinstance(outcome, Report)):
            return outcome
        changes = {network: change.copy() for network, change in outcome.changes.items()}
        earlier = self._earlier_in_round(task)
        own = _latest(earlier)
        for network, change in changes.items():
            for name in task.private_parts.get(network, ()):
                span = self._layouts[network][name].span
                own[f"{network}/{name}"] = task.weights[network][span] + change[span]
                change[span] = np.where(np.isfinite(change[span]), 0, np.nan)  # to show divergence
        self._write(task.state_version + 1, task.round, earlier | {task.place_in_round: own})
        return replace(outcome, changes=changes)

    def _merged(self, weights: Arrays, own: Arrays) -> Arrays:
        merged = {}
        for network, flat in weights.items():
            merged[network] = flat.copy()
            for name, part in under(network, own).items():
                merged[network][self._layouts[network][name].span] = part
        return merged

    def _committed(self, version: int) -> Arrays:
        """Return the parts after so many of the site's rounds have counted."""
        if not (version and self.exist):
            return {}
        _, by_place = self._read(version)
        if not by_place:
            log.warning(f"{self._file(version)} is gone, so those parts begin afresh.")
        return _latest(by_place)

    def _earlier_in_round(self, task: Train) -> dict[Place, Arrays]:
        round_number, by_place = self._read(task.state_version + 1)
        if round_number != task.round:  # that round did not count
            return {}
        return {place: own for place, own in by_place.items() if place < task.place_in_round}

    def _read(self, version: int) -> tuple[int | None, dict[Place, Arrays]]:
        """Return the round that made a version, and its parts after each exchange."""
        if not self._file(version).is_file():
            return None, {}
        arrays, facts = load_arrays(self._file(version), "private parts", FORMAT_VERSION)
        places = enumerate(facts["places"])
        return facts["round"], {tuple(place): under(str(i), arrays) for i, place in places}

    def _write(self, version: int, round_number: int, by_place: dict[Place, Arrays]) -> None:
        arrays: Arrays = {}
        for number, own in enumerate(by_place.values()):
            arrays |= prefixed(str(number), own)
        facts = {"round": round_number, "places": list(by_place)}
        self._folder.mkdir(exist_ok=True)
        save_arrays(self._file(version), arrays, "private parts", FORMAT_VERSION, facts, True)

    def _file(self, version: int) -> Path:
        return self._folder / f"{version}.safetensors"


def _latest(by_place: Mapping[Place, Arrays]) -> Arrays:
    return dict(by_place[max(by_place)]) if by_place else {}
