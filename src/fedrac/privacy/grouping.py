"""Keep a masked run's groups in step with its fleet, and draw whole groups from them."""

import logging
import time
from collections.abc import Collection, Sequence

import numpy as np

from fedrac.config import Config
from fedrac.config.base import values_of
from fedrac.core.errors import RunFailed
from fedrac.federation.server.aggregation import Groups, first_clients
from fedrac.federation.server.availability import Availability
from fedrac.privacy.groups import Fleet, Group, why_sitting_out, with_new_groups
from fedrac.privacy.state import PrivacyState

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = 0.5
MOST_REASONS = 3


class Grouping:
    """A run's groups, and which of them can be summed.

    Attributes:
        groups: All of the run's groups.
        whole: Those that could be summed at the last update.
        sitting_out: Why each other site that is not revoked could not.
    """

    def __init__(self, privacy_state: PrivacyState) -> None:
        self._ledger = privacy_state
        self.groups = privacy_state.groups()
        self.whole: list[Group] = []
        self.sitting_out: dict[int, str] = {}

    def update(self, config: Config, absent: Collection[int]) -> None:
        """Make and store any new groups, and log each new reason for sitting out."""
        population = config.population
        revoked = frozenset(population.revoked)
        released = self._ledger.released()
        fleet = Fleet(population.clients or 0, revoked, frozenset(absent), released)
        if (groups := with_new_groups(self.groups, fleet, config.seed)) != self.groups:
            self._ledger.keep_groups(groups)
            self.groups = groups
        self.whole = [group for group in groups if fleet.is_whole(group)]
        known = self.sitting_out
        self.sitting_out = why_sitting_out(groups, fleet)
        news = {site: why for site, why in self.sitting_out.items() if known.get(site) != why}
        for line in _in_words(news):
            log.warning(line)

    def await_whole(
        self, config: Config, absent: Collection[int], availability: Availability
    ) -> None:
        """Update the groups, and wait up to `sites.deadline` until one is whole.

        The wait also ends if sites are invited or revoked, as `config` is then out of date.
        """
        self.update(config, absent)
        is_served = config.population.env is None
        deadline = time.monotonic() + (config.sites.deadline if is_served else 0)
        while not self.whole:
            if time.monotonic() >= deadline:
                reasons = " ".join(_in_words(self.sitting_out)[:MOST_REASONS])
                raise RunFailed(f"Secure aggregation has no whole group to sum. {reasons}")
            time.sleep(SECONDS_BETWEEN_LOOKS)
            settings, absent = availability.membership()
            if values_of(config, settings) != settings:
                return
            self.update(config, absent)

    def draw(self, clients: int, rng: np.random.Generator) -> list[int]:
        """Return the members of whole groups, drawn until there are `clients` of them or more."""
        return sorted(first_clients(self.shuffled(rng), clients))

    def shuffled(self, rng: np.random.Generator) -> Groups:
        """Return the members of each whole group, with the groups in a random order."""
        return [self.whole[index].members for index in rng.permutation(len(self.whole))]

    def holding(self, clients: Sequence[int]) -> list[Group]:
        """Return the whole groups that have any of `clients`."""
        wanted = set(clients)
        return [group for group in self.whole if wanted.intersection(group.members)]


def _in_words(reasons: dict[int, str]) -> list[str]:
    sites: dict[str, list[str]] = {}
    for site, reason in sorted(reasons.items()):
        sites.setdefault(reason, []).append(str(site))
    return [f"Site {' and site '.join(numbers)}: {reason}." for reason, numbers in sites.items()]
