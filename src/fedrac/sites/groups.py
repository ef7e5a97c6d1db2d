"""What `invite`, `revoke` and `status` do about the groups of a run with secure aggregation."""

import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrac.config.sources import read_settings
from fedrac.core.errors import BadInput
from fedrac.privacy.encoding import MOST_SITES
from fedrac.privacy.groups import FEWEST, Fleet, why_sitting_out
from fedrac.privacy.state import FOLDER, StoredPrivacyState
from fedrac.sites import roster as rosters
from fedrac.store.folder import RunFolder


def check_invitation(folder: Path, site: int | str | None) -> None:
    """Refuse an invitation that secure aggregation has no place for. With no `site`, a new one."""
    rosters.require_served(folder)
    if not _is_masked(folder):
        return
    fleet = _fleet(folder)
    client = fleet.size if site is None else rosters.read_roster(folder).find(site)
    if client in fleet.released:
        raise BadInput(
            f"The group of site {client} was allowed to go on without it. Its numbers may be "
            "known since, so in another group it would hide nobody."
        )
    is_one_more = client == fleet.size or client in fleet.revoked
    if is_one_more and fleet.size - len(fleet.gone) >= MOST_SITES:
        raise BadInput(f"privacy.secure_aggregation takes up to {MOST_SITES} sites.")


def revoke(folder: Path, site: int | str, regroup: bool = False) -> str:
    """Revoke a site, and return what its operator needs to know.

    Args:
        folder: The run's.
        site: The site's number or name.
        regroup: Whether the rest of its group may go on without it.
    """
    rosters.require_served(folder)
    is_masked = _is_masked(folder)
    if regroup and not is_masked:
        raise BadInput(f"--regroup is for a run with secure aggregation, which {folder} is not.")
    news = f"Site {rosters.revoke(folder, site)} is revoked."
    if not is_masked:
        return news
    client = rosters.read_roster(folder).find(site)
    privacy_state = _ledger(folder)
    members = [
        c for group in privacy_state.groups() if client in group.members for c in group.members
    ]
    if regroup and members:
        with rosters.roster_lock(folder):
            privacy_state.release(client)
    fleet = _fleet(folder)
    if not (rest := [member for member in members if member not in fleet.gone]):
        return news
    reveals = (
        f"By comparing the old group's sums with the new one's, the coordinator can work out site "
        f"{client}'s own moments and returns, or how they differ from those of any sites that "
        "take its place."
    )
    whom = f"The rest of its group ({', '.join(map(str, rest))})"
    if client not in fleet.released:
        command = shlex.join(["fedrac", "revoke", str(folder), str(client), "--regroup"])
        outlook = f"{whom} sit out, unless you allow them a new group."
        return f"{news}\n{outlook} {reveals}\nTo allow it: {command}"
    if barring := sorted(fleet.revoked.difference(fleet.released).intersection(members)):
        when = f"once you also allow it for site {barring[0]}."
    elif len(rest) < FEWEST:
        when = f"once they are {FEWEST} again. To add a site, use: fedrac invite DIR --new"
    else:
        when = "from the next round."
    return f"{news}\n{reveals}\n{whom} go on {when}"


def group_status(folder: Path, away: Collection[int] | None) -> dict[int, dict[str, Any]]:
    """Return each site's group, and why it is not summed. It is empty for a run without masks.

    Args:
        folder: The run's.
        away: The sites that are not connected, or None if the coordinator is not running.
    """
    if not _is_masked(folder):
        return {}
    fleet = replace(_fleet(folder), absent=frozenset(away or ()))
    groups = _ledger(folder).groups()
    reasons = why_sitting_out(groups, fleet) if groups else {}
    members = {client: list(group.members) for group in groups for client in group.members}
    return {c: {"group": members.get(c), "sits_out": reasons.get(c)} for c in range(fleet.size)}


def _is_masked(folder: Path) -> bool:
    with suppress(BadInput, KeyError, TypeError):  # damaged settings must not stop a revocation
        return bool(read_settings(RunFolder(folder).config)["privacy"]["secure_aggregation"])
    return False


def _ledger(folder: Path) -> StoredPrivacyState:
    return StoredPrivacyState(folder=folder / FOLDER)


def _fleet(folder: Path) -> Fleet:
    hashes = rosters.read_roster(folder).hashes
    revoked = frozenset(client for client, hashed in enumerate(hashes) if not hashed)
    return Fleet(len(hashes), revoked, released=_ledger(folder).released())
