"""Who learns: a federation, or one of the two references that it is measured against."""

from collections.abc import Callable, Sequence

from fedrac.config import Config
from fedrac.federation.server import scales
from fedrac.federation.server.dispatch import Dispatcher, Results
from fedrac.federation.state import State
from fedrac.federation.tasks import Collect, Task, Train
from fedrac.rollouts.trajectory import Rollout

RunExchange = Callable[[Sequence[Task]], Results]


class Federated:
    """Each client learns from its own steps, and the coordinator aggregates their changes.

    Attributes:
        federates: Whether several learners' changes are aggregated.
        has_policy: Whether the run ends with a policy for all clients.
    """

    federates = True
    has_policy = True

    def prepare_clients(self, send: Dispatcher, state: State, clients: Sequence[int]) -> State:
        """Return `state` with anything that the round's `clients` need before they train."""
        return state

    def train(self, run: RunExchange, tasks: Sequence[Task]) -> Results:
        """Return what comes of one exchange's `tasks`, which `run` sends to the clients."""
        return run(tasks)


class Alone(Federated):
    """The reference in which clients share only the first weights, and keep what they learn."""

    federates = False
    has_policy = False

    def prepare_clients(self, send: Dispatcher, state: State, clients: Sequence[int]) -> State:
        return scales.calibrate_apart(send, state, clients)

    def train(self, run: RunExchange, tasks: Sequence[Task]) -> Results:
        return run(tasks)._replace(bytes_up=0, bytes_down=0)


class Pooled(Federated):
    """The reference in which clients get the actor, and send their steps to one learner."""

    federates = False

    def train(self, run: RunExchange, tasks: Sequence[Task]) -> Results:
        collected = run([task.as_kind(Collect) for task in tasks])
        if not collected.reports:
            return Results(tasks, [], collected.failures, [])
        rollout = Rollout.joined([each.rollout for each in collected.reports if each.rollout])
        first = next(task for task in tasks if task.client == collected.clients[0])
        learning = first.as_kind(Train, rollout=rollout, ends_round=False)
        learned = run([learning])
        steps = rollout.steps
        up = 4 * (steps.observations.size + steps.raw_actions.size + steps.rewards.size)
        up += sum(part.nbytes for part in (rollout.masks, rollout.pixels) if part is not None)
        down = len(tasks) * learning.weights["actor"].nbytes
        rollout_reports = collected.reports if learned.reports else []
        failures = collected.failures + learned.failures
        return Results(tasks, learned.reports, failures, rollout_reports, up, down)


def mode_of(config: Config) -> Federated:
    """Return the mode that `federation.mode` names."""
    return {"federated": Federated, "alone": Alone, "pooled": Pooled}[config.federation.mode]()
