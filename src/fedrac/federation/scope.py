"""What a strategy or a client transform is told, beside its methods' arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.seeds import generator
from fedrac.learners.protocol import Combine
from fedrac.models.networks import Part


def weighted_mean(vectors: Sequence[np.ndarray], sizes: Sequence[float]) -> np.ndarray:
    """Return the mean of `vectors`, weighted by their `sizes`, in float64."""
    pairs = zip(sizes, vectors, strict=True)
    return np.asarray(sum(size * vector.astype(np.float64) for size, vector in pairs)) / sum(sizes)


@dataclass(frozen=True)
class Scope:
    """What a strategy or a transform finds in `self.scope` during each call.

    Attributes:
        round: The round in progress, from 1.
        exchange: Which of the round's exchanges for this network it is, from 0.
        network: The network's name, such as "actor", in a call about one network.
        client: The client's number, in a call about one client.
        metrics: While aggregating, each reporting client's own, as in `metrics[3]["kl"]`.
        memories: For a strategy, every network's memory by its name, to read.
        combine: The run's aggregator, from vectors and their sizes to one vector.
    """

    config: Config = field(default_factory=Config)
    round: int = 0
    layouts: Mapping[str, Mapping[str, Part]] = field(default_factory=dict)
    combine: Combine = weighted_mean
    purpose: str = ""
    exchange: int = 0
    network: str | None = None
    client: int | None = None
    metrics: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    memories: Mapping[str, Arrays] = field(default_factory=dict)
    logged: dict[str, list[float]] = field(default_factory=dict)

    @property
    def options(self) -> Mapping[str, Any]:
        """Return the settings under [federation.options]."""
        return self.config.federation.options

    @property
    def layout(self) -> Mapping[str, Part]:
        """Return the named parts of this call's network."""
        return self.layouts[self.network or "actor"]

    @cached_property
    def rng(self) -> np.random.Generator:
        """Return a generator, seeded by the run, round, method, network and client."""
        return generator(*self.occasion)

    @property
    def occasion(self) -> tuple[int, str, int, int]:
        """Return what seeds this call's random numbers."""
        purpose = " ".join(
            str(part) for part in (self.purpose, self.network, self.exchange) if part
        )
        return self.config.seed, purpose, self.round, self.client or 0

    def log(self, name: str, value: float) -> None:
        """Add a number to the round's metrics. Those logged under one name are averaged."""
        if not math.isfinite(value):
            raise ValueError(f"'{name}' is {value}, and only a finite number can be logged.")
        self.logged.setdefault(str(name), []).append(float(value))

    def logged_under(self, heading: str) -> dict[str, float]:
        """Return the mean of each logged number, named "`heading`/name"."""
        return {f"{heading}/{name}": fmean(values) for name, values in self.logged.items()}
