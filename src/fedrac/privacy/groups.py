"""The fixed, disjoint groups in which secure aggregation sums a fleet.

Sums over changing sets of sites can be solved for each site (So and others, "Securing Secure
Aggregation", 2021). If every sum is of whole groups, no combination of them splits a group.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator
from fedrac.privacy.encoding import MOST_SITES

FEWEST = 3  # of two, each would learn the other's update from the sum


class Group(NamedTuple):
    members: tuple[int, ...]  # sorted
    generation: int = 0  # how often the operator has let any of its members change groups


@dataclass(frozen=True)
class Fleet:
    """The sites of a run at one moment."""

    size: int
    revoked: frozenset[int] = frozenset()
    absent: frozenset[int] = frozenset()
    released: frozenset[int] = frozenset()  # revoked sites whose groups may go on without them

    @property
    def gone(self) -> frozenset[int]:
        return self.revoked | self.released

    def is_whole(self, group: Group) -> bool:
        return self.gone.isdisjoint(group.members) and self.absent.isdisjoint(group.members)

    def may_regroup(self, group: Group) -> bool:
        """Return whether `group` has lost members, and the operator has released each of them."""
        lost = self.gone.intersection(group.members)
        return bool(lost) and lost <= self.released


def check_fleet(config: Config) -> None:
    """Refuse a fleet that is too small or too large for secure aggregation, if that is on."""
    if not config.privacy.secure_aggregation:
        return
    clients = config.population.founders
    per_round = config.federation.clients_per_round or 0
    if per_round < FEWEST or not FEWEST <= clients <= MOST_SITES:
        raise BadInput(
            f"privacy.secure_aggregation takes {FEWEST} to {MOST_SITES} clients, and {FEWEST} "
            f"or more in a round. Here there are {clients:,}, and {per_round} in a round."
        )


def with_new_groups(groups: Sequence[Group], fleet: Fleet, seed: int) -> list[Group]:
    """Return `groups`, and the new ones that the sites which are waiting and present can make.

    What is left of a released group stays together, and its new group replaces the old one.
    """
    kept = [group for group in groups if not fleet.may_regroup(group)]
    released = [group for group in groups if fleet.may_regroup(group)]
    remains = [Group(_without(group, fleet.gone), group.generation + 1) for group in released]
    grouped = {site for group in groups for site in group.members}
    unavailable = grouped | fleet.gone | fleet.absent
    order = generator(seed, "groups").permutation(fleet.size).tolist()
    newcomers = [Group((site,)) for site in order if site not in unavailable]
    places = MOST_SITES - len(grouped - fleet.gone)
    new = _packed([*remains, *newcomers[: max(0, places)]])
    return [*kept, *new] if new else list(groups)


def why_sitting_out(groups: Sequence[Group], fleet: Fleet) -> dict[int, str]:
    """Return the reason for each site that is not revoked and cannot be summed now."""
    reasons: dict[int, str] = {}
    waiting = set(range(fleet.size)) - fleet.gone
    for group in groups:
        if fleet.may_regroup(group):
            continue
        waiting.difference_update(group.members)
        if revoked := sorted(fleet.gone.difference(fleet.released).intersection(group.members)):
            reason = (
                f"its group sits out, as {named(revoked)} revoked. To let the rest go on, see: "
                f"fedrac revoke DIR {revoked[0]}"
            )
        elif absent := sorted(fleet.absent.intersection(group.members)):
            reason = f"its group sits out, as {named(absent)} away"
        else:
            continue
        reasons |= dict.fromkeys(_without(group, fleet.gone), reason)
    present = len(waiting - fleet.absent)
    reason = f"it waits for a group, which takes {FEWEST} connected sites without one"
    return reasons | dict.fromkeys(sorted(waiting), f"{reason} ({present} so far)")


def named(sites: Sequence[int]) -> str:
    """Return "site 1 is" or "sites 1, 2 are"."""
    numbers = ", ".join(map(str, sites))
    return f"site {numbers} is" if len(sites) == 1 else f"sites {numbers} are"


def _without(group: Group, sites: Collection[int]) -> tuple[int, ...]:
    return tuple(site for site in group.members if site not in sites)


def _packed(parts: Sequence[Group]) -> list[Group]:
    """Join `parts` into groups of FEWEST or more, and spread any that are left over among those."""
    groups: list[list[Group]] = []
    left_over: list[Group] = []
    for part in parts:
        left_over.append(part)
        if sum(len(each.members) for each in left_over) >= FEWEST:
            groups.append(left_over)
            left_over = []
    if not groups:
        return []
    for index, part in enumerate(left_over):
        groups[-1 - index % len(groups)].append(part)
    return [_joined(group) for group in groups]


def _joined(parts: Sequence[Group]) -> Group:
    members = sorted(site for part in parts for site in part.members)
    return Group(tuple(members), max(part.generation for part in parts))
