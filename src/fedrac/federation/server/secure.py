"""Federation under secure aggregation: the coordinator learns only sums, as one report."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput, RunFailed
from fedrac.federation.messages import Failure, Parcels, Report, Step, Task
from fedrac.federation.privacy.fixed_point import MOST_SITES
from fedrac.federation.privacy.ledger import Ledger
from fedrac.federation.privacy.masks import FEWEST, Refused, secure_sum, threshold
from fedrac.federation.privacy.summands import Summands
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.modes import Exchange, Mode, Send
from fedrac.federation.server.pacing import at_one_pace
from fedrac.federation.server.scales import MOST_CALIBRATED, calibration_order
from fedrac.federation.server.transitions import plan_to_act
from fedrac.federation.state import State

log = logging.getLogger("fedrac")

ONLY_SUMS = "the coordinator saw only sums"
UNCOUNTED = "it is not in the masked sum"  # as its parcels were misshapen, or before a resume


class Unsummed(RunFailed):
    def __init__(self, task: Task, cause: object, failures: list[Failure]) -> None:
        lost = "".join(f" Client {each.client}: {each.cause}." for each in failures[:3])
        super().__init__(f"Secure aggregation fails in round {task.round}: {cause}.{lost}")
        self.failures = failures


class Summed(Mode):
    fewest = FEWEST

    def __init__(self, config: Config, ledger: Ledger) -> None:
        clients, per_round = config.population.clients or 0, config.federation.clients_per_round
        if not FEWEST <= (per_round or 0) <= clients <= MOST_SITES:
            raise BadInput(
                f"privacy.secure_aggregation takes {FEWEST} to {MOST_SITES} clients, and {FEWEST} "
                f"or more in a round. Here there are {clients:,}, and {per_round} in a round."
            )
        self.ledger, self._warned = ledger, False

    def calibrated(self, send: Dispatcher, state: State) -> State:
        tasks = plan_to_act("calibrate", state, sorted(calibration_order(send)[:MOST_CALIBRATED]))
        [total] = self.exchange(send, tasks).reports
        assert total.statistics
        return replace(state, statistics=total.statistics, env_steps=total.steps)

    def exchange(self, send: Send, tasks: list[Task]) -> Exchange:
        """The first counted client stands for the fleet, and the rest have empty reports."""
        first, failures = tasks[0], list[Failure]()
        summands = Summands(first)
        label = "-".join([first.kind, *first.steering, str(first.turn.number)])
        summed = self.ledger.once(
            first.round, label, lambda: _summed(send, tasks, summands, failures)
        )
        counted = summed["counted"].tolist()
        if not (total := summands.report(summed["total"].tobytes(), len(counted))):
            raise Unsummed(first, "the stored sum does not fit the settings", [])
        samples = [task.answer() for task in tasks if task.client in counted] or [first.answer()]
        samples[0] = total = replace(total, client=samples[0].client, summed=tuple(counted))
        causes = {failure.client: failure for failure in failures}
        missing = (task.client for task in tasks if task.client not in counted)
        absent = [causes.get(client, Failure(client, UNCOUNTED)) for client in missing]
        return Exchange(tasks, [total], absent, samples, *summed["traffic"].tolist())

    def play(self, send: Send, tasks: list[Task]) -> tuple[list[Report], list[Failure]]:
        try:
            exchange = self.exchange(send, tasks)
        except Unsummed as error:
            log.warning(f"There is no evaluation. {error}")
            return [], error.failures
        return exchange.reports, exchange.failures

    def with_moments(self, config: Config, state: State, samples: Sequence[Report]) -> State:
        total = samples[0]
        assert total.statistics
        if 0 < total.metrics.get("odd_clients", 0) < len(samples) and not self._warned:
            self._warned = True
            log.warning(
                "Some clients find their readings or rewards far from the fleet's scale, so one "
                "may be in other units. Under secure aggregation, only their own logs say more."
            )
        return replace(state, statistics=state.statistics + total.statistics)

    def paced(self, config: Config, state: State, reports: Sequence[Report]) -> State:
        metrics = reports[0].metrics
        return at_one_pace(config, state, metrics["kl"], metrics.get("advantage_rms"))

    def record(self, state: State) -> dict[str, object]:
        return {"privacy": ONLY_SUMS}


def _summed(send: Send, tasks: list[Task], summands: Summands, failures: list[Failure]) -> Arrays:
    """Take the protocol's four steps, and add to `failures` the clients that drop on the way."""
    first, traffic = tasks[0], np.zeros(2, np.int64)
    quorum = max(threshold(len(tasks)), first.quorum)

    def sent(tasks: list[Task]) -> dict[int, Parcels]:
        exchange = Mode().exchange(send, tasks)
        failures.extend(exchange.failures)
        traffic[:] += exchange.bytes_up, exchange.bytes_down
        return {report.client: report.parcels for report in exchange.reports}

    def ask(step: Step, parcels: dict[int, Parcels]) -> dict[int, Parcels]:
        task = Task("sum", first.round, 0, pinned=True, quorum=quorum, step=step)
        task = replace(task, answer_bytes=summands.size)
        return sent([replace(task, client=c, parcels=own) for c, own in parcels.items()])

    keys = sent([replace(task, step="advertise", quorum=quorum) for task in tasks])
    adverts = {client: parcels.get(client, b"") for client, parcels in keys.items()}
    try:
        if len(adverts) > MOST_SITES:  # a fleet can grow
            raise Refused(f"a sum has room for {MOST_SITES} sites")
        counted, total = secure_sum(ask, adverts, summands.size, first.quorum)
        if not summands.report(total, len(counted)):
            raise Refused("the masks do not cancel, so a site has not kept to the protocol")
    except Refused as refusal:
        raise Unsummed(first, refusal, failures) from None
    as_array = np.frombuffer(total, np.uint8)
    return {"total": as_array, "counted": np.array(counted), "traffic": traffic}
