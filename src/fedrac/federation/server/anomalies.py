"""Name the clients whose samples are odd, and say what to do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import WIDEST, Moments
from fedrac.federation.outcomes import MAX_ANOMALIES, Anomaly, Failure, FailureCode, Report
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.statistics import Bounded, judged, with_own_readings
from fedrac.federation.state import State
from fedrac.federation.tasks import RolloutTask, Task

FINDINGS = {
    "glitch": "reading {} of its observations took a value far from all its others.",
    "far": "reading {} of its observations lies far from the other clients', as if in other units.",
    "tiny": "reading {} of its observations is far smaller than the other clients', as if in other "
    "units.",
    "rewards": "its rewards are far larger than the other clients', as if in other units.",
}
KEPT_OUT = (
    "It used to be like theirs, so it is kept out of the shared scale. Where that holds for half "
    "of its readings, its updates are left out too. Check that sensor."
)
OWN_REWARD_SCALE = "It trains on a scale of its own."
ADVICE = {
    "glitch": "Such values are kept out of the scale, and the policy sees them clipped. "
    "Check that sensor.",
    "far": KEPT_OUT,
    "tiny": KEPT_OUT,
    "rewards": OWN_REWARD_SCALE,
}
OWN_UNITS = dict.fromkeys(
    FINDINGS,
    "It gets a scale of its own, and so a policy of its own: deploy that with --client, or in "
    "Python with client=.",
) | {"rewards": OWN_REWARD_SCALE}
STILL_COUNTED = dict.fromkeys(
    FINDINGS, "It counts all the same. If its units do differ, convert them in the environment."
)

LEFT_OUT = "half of its readings are in other units"


class AnomalyFilter:
    """A client knows if most of its samples are odd, but not whether the others' are too.

    So an anomaly counts only once another client, in that round or the next, reports without it.
    A reading that starts to vary everywhere then accuses nobody.
    """

    def __init__(self, send: Dispatcher, leaves_out: bool) -> None:
        """Filter the reports that `send` brings. Unless it `leaves_out` odd clients, name them."""
        self.send = send
        self._leaves_out = leaves_out
        self._found: dict[int, Moments] = {}  # this round's, as State.own_units holds them
        self._fitting: set[int] = set()  # this round's clients with no odd reading
        self._suspects: dict[int, list[Anomaly]] = {}  # of the last round; only ever named

    def send_and_filter(
        self, state: State, tasks: Sequence[Task]
    ) -> tuple[list[Report], list[Failure]]:
        """Send `tasks`, and leave out the clients that the policy can make no sense of."""
        reports, failures = self.send(tasks)
        name_glitches(self.send, reports)
        has_moments = isinstance(tasks[0], RolloutTask) and tasks[0].wants_moments
        if not (has_moments and self._shares_scales(state)):
            return reports, failures
        earlier = self._suspects
        self._suspects = _suspects(self.send.config, state, reports)
        for client, anomalies in [*earlier.items(), *self._suspects.items()]:
            confirmed = _confirmed(client, anomalies, reports)
            _name(self.send, client, confirmed, self._advice_for(state, client))
        self._note_units(state, reports)
        blind = [
            c for c, odd in self._suspects.items() if _blinds(state, _confirmed(c, odd, reports))
        ]
        if len(blind) == len(reports) or not self._leaves_out:
            return reports, failures
        failures += [Failure(client, LEFT_OUT, code=FailureCode.EXCUSED) for client in blind]
        return [report for report in reports if report.client not in blind], failures

    def with_own_units(self, state: State) -> State:
        """Return `state` with a scale of its own for each client that is new, and in other units.

        A client that once fitted the shared scale gets none: its sensor has more likely failed.
        """
        own_units = state.own_units | self._found
        shared_units = state.shared_units.union(self._fitting).difference(own_units)
        self._found = {}
        self._fitting = set()
        return replace(state, own_units=own_units, shared_units=shared_units)

    def _note_units(self, state: State, reports: Sequence[Report]) -> None:
        if not self._leaves_out:
            return
        for report in reports:
            client = report.client
            suspected = self._suspects.get(report.client, [])
            readings = _readings_in(_confirmed(client, suspected, reports))
            if not _readings_in(suspected):
                self._fitting.add(client)
            elif readings and report.statistics and client not in state.shared_units:
                seen = report.statistics.observations
                self._found[client] = with_own_readings(state.own_units.get(client), seen, readings)

    def _advice_for(self, state: State, client: int) -> Mapping[str, str]:
        if not self._leaves_out:
            return STILL_COUNTED
        return ADVICE if client in state.shared_units else OWN_UNITS

    def _shares_scales(self, state: State) -> bool:
        return self.send.config.federation.statistics == "shared" and not state.own_statistics


def _suspects(config: Config, state: State, reports: Sequence[Report]) -> dict[int, list[Anomaly]]:
    if not any(report.anomalies for report in reports):
        return {}
    new = {report.client: report.statistics for report in reports if report.statistics}
    rollouts = [*new.values(), *state.recent_moments.values()]
    widest = np.max([each.observations.variance for each in rollouts], axis=0)
    return {
        report.client: [odd for odd in report.anomalies if _holds(odd, verdict, widest)]
        for report, verdict in zip(reports, judged(config, state, new), strict=True)
    }


def _confirmed(
    client: int, anomalies: Sequence[Anomaly], reports: Sequence[Report]
) -> list[Anomaly]:
    others = [report.anomalies for report in reports if report.client != client]
    return [odd for odd in anomalies if any(odd not in each for each in others)]


def _blinds(state: State, anomalies: Sequence[Anomaly]) -> bool:
    """Return whether at least half of the readings are odd. With fewer, a client can learn."""
    varying = min(int(state.statistics.observations.has_scale.sum()), MAX_ANOMALIES)
    return 2 * len(_readings_in(anomalies)) >= max(varying, 1)


def _readings_in(anomalies: Sequence[Anomaly]) -> list[int]:
    return [anomaly.reading for anomaly in anomalies if anomaly.kind in ("far", "tiny")]


def name_glitches(send: Dispatcher, reports: Sequence[Report]) -> None:
    for report in reports:
        _name(send, report.client, (o for o in report.anomalies if o.kind == "glitch"), ADVICE)


def _holds(anomaly: Anomaly, verdict: Bounded, widest: np.ndarray) -> bool:
    """Return whether the fleet's moments confirm `anomaly`.

    A reading near 0 that varies as much as the others' is in the same units.
    """
    if anomaly.kind == "far":
        return anomaly.reading in verdict.readings.nonzero()[0]
    if anomaly.kind == "tiny":
        narrow = WIDEST**2 * verdict.statistics.observations.variance < widest
        return anomaly.reading in narrow.nonzero()[0]
    return anomaly.kind == "rewards" and verdict.returns


def _name(
    send: Dispatcher, client: int, anomalies: Iterable[Anomaly], advice: Mapping[str, str]
) -> None:
    """Warn of the first reading that has each kind of anomaly."""
    for kind, reading in dict(reversed(list(anomalies))).items():
        send.warn(client, f"{FINDINGS[kind].format(reading)} {advice[kind]}")
