"""A protected run's secret, and the sums that it has learned since its last checkpoint."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.federation.privacy.accounting import Terms, terms_for


@dataclass(frozen=True)
class Ledger:
    """This one remembers nothing, which will do for work that is never resumed."""

    key: bytes = field(default=b"", repr=False)  # draws the clients and the noise
    terms: Terms | None = None

    @classmethod
    def fresh(cls, config: Config) -> Self:
        return cls(secrets.token_bytes(32), terms_for(config)) if config.privacy.epsilon else cls()

    def once(self, number: int, label: str, work_out: Callable[[], Arrays]) -> Arrays:
        """The sum `label` of round `number`. A resumed run gets the stored one.

        A second sum, of slightly other clients, would give those away by subtraction.
        """
        return work_out()
