"""The one round loop's body: the same for every backend, strategy, order and environment."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.envs.population import Params, show_params
from fedrac.errors import BadInput, RunFailed
from fedrac.federation import diagnosis, records
from fedrac.federation.coordinator import commit, participants, plan
from fedrac.federation.messages import NETWORKS, Backend, Failure, Kind, Report, Task
from fedrac.federation.model import networks_for
from fedrac.federation.records import Record
from fedrac.federation.screening import DIVERGED, screen
from fedrac.federation.state import State
from fedrac.federation.strategies import load_strategy
from fedrac.moments import Statistics
from fedrac.seeds import generator
from fedrac.spaces import Spaces

log = logging.getLogger("fedrac")

MAX_DESCRIBED = 256  # in a larger population, the rest are checked at their first task
MAX_CALIBRATION_TRIES = 8
MAX_WEIGHTS = 50_000_000
MAX_ROLLOUT_NUMBERS = 200_000_000
OCCASIONS = {"train": "round {}", "diagnose": "the diagnostics", "evaluate": "the evaluation"}


class Federation:
    """Sends tasks through a backend, and tells the log who failed and why."""

    def __init__(self, config: Config, clients: Sequence[Params], backend: Backend) -> None:
        self.config, self.clients, self.backend = config, clients, backend
        self.strategy = load_strategy(config)
        self._explained: set[int] = set()

    def run_round(self, state: State) -> tuple[State, Record]:
        """One round of Algorithm 1."""
        config, two_stage = self.config, self.config.federation.order == "two-stage"
        clients = participants(config, state)
        needed = max(1, math.ceil(config.federation.quorum * len(clients) - 1e-9))
        record: Record = {}
        before, traffic, failures, accepted = state, np.zeros(2, int), [], []
        for networks in [("critic",), ("actor",)] if two_stage else [NETWORKS]:
            tasks = plan(config, self.strategy, state, clients, networks)
            reports, failed = self._exchange(tasks)
            clients = [r.client for r in reports] + list(tasks[0].peers if reports else ())
            failures += failed
            if len(clients) < needed:
                raise RunFailed(_no_quorum(state.round + 1, len(clients), needed, failures))
            state = commit(config, self.strategy, state, reports)
            accepted += reports
            record |= records.training_record(reports)
            traffic += records.traffic(config, tasks, reports)
        if diagnosis.is_due(config, state.round):
            record |= self._diagnose(before, state, accepted)
        head = {"round": state.round, "env_steps": state.env_steps, "clients": clients}
        tail = dict(zip(("bytes_up", "bytes_down"), traffic.tolist(), strict=True))
        return state, head | record | tail | {"left_out": records.left_out(failures)}

    def evaluate(
        self, state: State, clients: Sequence[int] | None = None
    ) -> tuple[list[Report], list[Failure]]:
        everyone = range(len(self.clients))
        return self._exchange([_acting_task("evaluate", state, c) for c in clients or everyone])

    def initial_state(self) -> State:
        """Ask the clients for their spaces, and draw the first weights."""
        count, config = len(self.clients), self.config
        asked = np.unique(np.linspace(0, count - 1, min(count, MAX_DESCRIBED)).round().astype(int))
        tasks = [Task("describe", 0, client) for client in asked.tolist()]
        reports, _ = self._exchange(tasks, some_must_answer=True)
        spaces = self._common_spaces(reports)
        networks = networks_for(config, spaces)
        _check_sizes(config, spaces, sum(networks.sizes.values()))
        return State(
            spaces,
            networks.initial(generator(config.seed, "weights")),
            Statistics.empty(spaces.observation_size),
            np.full(count, config.ppo.initial_beta),
        )

    def calibrated(self, state: State) -> State:
        """One rollout sets the statistics, so that round 1 learns on scaled data."""
        candidates = generator(self.config.seed, "calibration").permutation(len(self.clients))
        for client in candidates[:MAX_CALIBRATION_TRIES].tolist():
            reports, failures = self._exchange([_acting_task("calibrate", state, client)])
            if reports and reports[0].statistics:
                return replace(state, statistics=reports[0].statistics, env_steps=reports[0].steps)
        raise RunFailed(f"No client that was tried could collect a rollout: {failures[-1].cause}")

    def name(self, client: int) -> str:
        params = self.clients[client] if 0 <= client < len(self.clients) else {}
        return f"client {client} ({show_params(params)})" if params else f"client {client}"

    def _diagnose(self, before: State, after: State, trained: Sequence[Report]) -> Record:
        local = diagnosis.local_networks(trained)
        reports, _ = self._exchange(diagnosis.plan_diagnosis(before, after, local))
        return diagnosis.diagnosis_record(before, local, reports)

    def _exchange(
        self, tasks: Sequence[Task], some_must_answer: bool = False
    ) -> tuple[list[Report], list[Failure]]:
        reports, failures = screen(tasks, self.backend(tasks), self.config.ppo.steps)
        for failure in failures:
            if failure.bad_input or (some_must_answer and not reports):
                everyone = not reports and len({f.cause for f in failures}) == 1
                whom = "" if everyone and failure.bad_input else f"{self._about(failure)} fails: "
                raise BadInput(f"{whom}{failure.cause}\n{failure.detail}".rstrip())
        for failure in failures:
            self._tell(failure, tasks[0])
        return reports, failures

    def _tell(self, failure: Failure, task: Task) -> None:
        """A client's traceback is shown once."""
        detail = "" if failure.client in self._explained else failure.detail
        if detail:
            self._explained.add(failure.client)
        when = OCCASIONS.get(task.kind, "the start").format(task.round)
        message = f"{self._about(failure)} is left out of {when}: {failure.cause}\n{detail}"
        log.warning(message.rstrip())

    def _about(self, failure: Failure) -> str:
        env = self.config.population.env
        called = env if isinstance(env, str) else getattr(env, "__name__", None)
        who = self.name(failure.client)
        return f"C{who[1:]} of {called}" if called else f"C{who[1:]}"

    def _common_spaces(self, reports: Sequence[Report]) -> Spaces:
        first, *others = reports
        assert first.spaces
        for other in others:
            if other.spaces and other.spaces != first.spaces:
                raise BadInput(
                    f"The spaces of {self.name(other.client)} differ from those of "
                    f"{self.name(first.client)}: {other.spaces.contrast(first.spaces)}. "
                    "One policy needs the same spaces on every client."
                )
        return first.spaces


def _acting_task(kind: Kind, state: State, client: int) -> Task:
    actor = {"actor": state.weights_of(client)["actor"]}
    return Task(kind, state.round, client, state.spaces, actor, state.statistics_of(client))


def _no_quorum(round_number: int, answered: int, needed: int, failures: list[Failure]) -> str:
    if diverged := [failure for failure in failures if failure.cause.startswith(DIVERGED)]:
        return (
            f"In round {round_number}, on client {diverged[0].client}, {diverged[0].cause}. "
            "The last good state is kept. Try a lower ppo.learning_rate."
        )
    return (
        f"Round {round_number} has {answered} sound reports, and federation.quorum needs {needed}. "
        f"Left out: {'; '.join(f'client {f.client}, {f.cause}' for f in failures[:3])}"
    )


def _check_sizes(config: Config, spaces: Spaces, weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise BadInput(
            f"The networks would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Use smaller observations or hidden layers."
        )
    numbers = config.ppo.steps * (spaces.observation_size + spaces.actions.outputs)
    if numbers > MAX_ROLLOUT_NUMBERS:
        raise BadInput(
            f"A rollout would hold {numbers:,} numbers, and the limit is {MAX_ROLLOUT_NUMBERS:,}. "
            "Use smaller observations or fewer ppo.steps."
        )
