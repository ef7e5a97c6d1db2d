"""A user's own change to what leaves a client, such as clipping or compression."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.moments import Moments, Statistics
from fedrac.core.plugins import blaming, load_subclass, name_of
from fedrac.core.seeds import borrowed_global_generators
from fedrac.federation.outcomes import Report
from fedrac.federation.scope import Scope
from fedrac.federation.tasks import PolicyTask, Train
from fedrac.learners.registry import learner_for

STATE = "transform"  # the prefix of its arrays in a client's state


class Transform:
    """Subclass this to change what a client sends, and override any of its methods.

    It runs on the client, and is made anew for each report, so only `state` lasts.

    Attributes:
        config: The run's settings.
        scope: The round, the client, the network and its layout, the options, a generator,
            and `log`.
        state: The client's own arrays by name, which the methods may change. It is empty at first,
            stays with the client, and is committed with the round.
    """

    scope = Scope()
    state: Arrays

    def __init__(self, config: Config) -> None:
        self.config = config

    def change(self, change: np.ndarray) -> np.ndarray:
        """Return what to send for one network's change.

        Args:
            change: The fitted weights less the starting ones, as a flat vector. The result has the
                same shape.
        """
        return change

    def moments(self, of: str, mean: np.ndarray, variance: np.ndarray) -> tuple[Any, Any]:
        """Return the mean and the variance to send.

        Args:
            of: "observations" or "returns" of a rollout, or the controller's "actions" and
                their "log_scales".
            mean: The true mean, for each reading.
            variance: The true variance, in the same shape.
        """
        return mean, variance

    def metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the metrics of training to send. The coordinator needs "kl" to adapt β.

        Args:
            metrics: The true ones, by name.
        """
        return metrics


def transform_class(config: Config) -> type[Transform]:
    """Return the class that `federation.transform` names, or Transform itself."""
    given = config.federation.transform or Transform
    return load_subclass("federation.transform", given, Transform, config.import_path)


def transformed(config: Config, task: PolicyTask, report: Report) -> Report:
    """Return `report` as it leaves the client. The coordinator screens it like any other."""
    if (kind := transform_class(config)) is Transform:
        return report
    layouts = learner_for(config, task.spaces).layouts
    scope = Scope(
        config,
        task.round,
        layouts,
        purpose="transform",
        exchange=task.exchange.number,
        client=task.client,
    )
    with (
        blaming(f"The transform {name_of(config.federation.transform)}"),
        borrowed_global_generators(*scope.occasion),
    ):
        transform = kind(config)
        stored = task.client_state if isinstance(task, Train) else {}
        transform.state = deepcopy(under(STATE, stored))
        changes = {}
        for network, change in report.changes.items():
            transform.scope = replace(scope, network=network)
            sent = transform.change(change.astype(np.float64))
            changes[network] = _like(change, sent).astype(np.float32)
        transform.scope = scope
        statistics = report.statistics and Statistics(
            *(_moments(transform, of, moments) for of, moments in vars(report.statistics).items())
        )
        actions = report.actions and _moments(transform, "actions", report.actions)
        scales = report.log_scales and _moments(transform, "log_scales", report.log_scales)
        metrics = {str(n): float(x) for n, x in transform.metrics(dict(report.metrics)).items()}
        state = {name: np.asarray(array) for name, array in transform.state.items()}
        if any(array.dtype.kind not in "biuf" for array in state.values()):
            raise TypeError("Its state should hold only numbers, and arrays of them.")
    metrics |= scope.logged_under("transform")
    report = replace(report, client_state=report.client_state | prefixed(STATE, state))
    report = replace(report, statistics=statistics, actions=actions, log_scales=scales)
    return replace(report, changes=changes, metrics=metrics)


def _moments(transform: Transform, of: str, moments: Moments) -> Moments:
    mean, variance = transform.moments(of, moments.mean.copy(), moments.variance.copy())
    return Moments(moments.count, _like(moments.mean, mean), _like(moments.mean, variance))


def _like(array: np.ndarray, given: Any) -> np.ndarray:
    if given is None or np.shape(given) != array.shape:
        raise ValueError(f"It should return an array of shape {array.shape}, not {given!r:.60}.")
    return np.asarray(given, np.float64)
