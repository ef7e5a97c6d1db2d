"""A protected run's secret, its groups, and the sums since its last checkpoint."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.privacy.accounting import Terms, terms_for
from fedrac.privacy.groups import Group


@dataclass(frozen=True)
class PrivacyState:
    """A protected run's secret and its terms. This base class stores nothing for a resume."""

    key: bytes = field(default=b"", repr=False)  # draws the clients and the noise
    terms: Terms | None = None

    @classmethod
    def fresh(cls, config: Config) -> Self:
        return cls(secrets.token_bytes(32), terms_for(config)) if config.privacy.epsilon else cls()

    def once(self, number: int, label: str, work_out: Callable[[], Arrays]) -> Arrays:
        """Return the sum `label` of round `number`: the stored one, or else what `work_out` gives.

        A second sum, of slightly other clients, would give those away by subtraction.
        """
        if (arrays := self.stored(number, label)) is None:
            arrays = work_out()
            self.keep(number, label, arrays)
        return arrays

    def stored(self, number: int, label: str) -> Arrays | None:
        """Return the sum `label` of round `number`, if it was stored."""
        return None

    def keep(self, number: int, label: str, arrays: Arrays) -> None:
        """Store a sum, before it is used."""

    def groups(self) -> list[Group]:
        """Return the groups of secure aggregation that were stored."""
        return []

    def keep_groups(self, groups: Sequence[Group]) -> None:
        """Store the groups, before any new one is summed."""

    def released(self) -> frozenset[int]:
        """Return the revoked sites whose groups the operator has allowed to go on."""
        return frozenset()
