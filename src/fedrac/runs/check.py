"""Try a run's settings and environment for a moment, and keep nothing."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter

from fedrac.backends.local import processes
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.terminal import duration
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.population.clients import count_trained, held_out
from fedrac.population.maps import check_maps
from fedrac.runs.beginning import first_state, tried
from fedrac.runs.loop import coordinator_for
from fedrac.runs.resolve import resolve
from fedrac.store.client_states import with_client_states
from fedrac.store.steps import steps_in_words

log = logging.getLogger("fedrac")

TRIED_CLIENTS = 64


def check(config: Config, workers: int | None = None) -> Iterator[str]:
    """Yield findings as they come, and raise BadInput if any client that is tried fails."""
    config, clients = resolve(config)
    check_maps(config, clients)
    rounds = config.federation.rounds
    per_round = config.federation.clients_per_round
    yield f"Settings     {len(clients)} clients, {per_round} a round, {rounds} rounds"
    with processes(config, clients, workers) as backend, ExitStack() as exits:
        scratch = Path(exits.enter_context(TemporaryDirectory()))
        backend = with_client_states(config, backend, scratch)
        coordinator = coordinator_for(config, clients, backend)
        exits.enter_context(_unlogged(coordinator.send.warnings))
        yield f"First        client {coordinator.send.label(0)}"
        try:
            started = perf_counter()
            state = first_state(coordinator)
            start_seconds = perf_counter() - started
            yield f"Spaces       {state.spaces}"
            if state.imitation and not config.start_from:
                yield f"Start        {state.imitation.in_words()}"
                yield f"Noise        {state.imitation.exploration_in_words()}"
            if not rounds:
                yield from _warnings(coordinator.send)
                return
            state = tried(coordinator.send, state)
            first, _ = coordinator.run_round(state)  # this one compiles
            started = perf_counter()
            _, record = coordinator.run_round(first)
            round_seconds = perf_counter() - started
            before = deepcopy(coordinator.send.steps)
        except RunFailed as error:
            raise BadInput(str(error)) from error
        scored = range(0, len(clients), -(-len(clients) // TRIED_CLIENTS))
        # This compiles too. It plays another policy, as no score may enter two masked sums.
        coordinator.evaluate(state, scored[:per_round])
        started = perf_counter()
        reports, _ = coordinator.evaluate(first, scored)
        evaluation_seconds = (perf_counter() - started) * len(clients) / len(scored)
        if failed := coordinator.send.ever_failed:
            raise BadInput(f"These clients fail, as shown above: {sorted(failed)}.")
    yield f"Environment  two rounds ran, and {len(scored)} clients played their episodes"
    yield from _warnings(coordinator.send)
    yield from (f"Warning      {each}" for each in coordinator.aggregation.start_warnings(state))
    if "noise_multiplier" in record:
        budget = f"ε = {config.privacy.epsilon:g} at δ = {config.privacy.delta:g}"
        yield f"Privacy      {budget} takes a noise multiplier of {record['noise_multiplier']:.3g}"
    if config.privacy.secure_aggregation:
        yield "Privacy      secure aggregation: the coordinator got only masked sums"
    evaluations = _evaluations(config)
    seconds = start_seconds + rounds * round_seconds + evaluations * evaluation_seconds
    yield f"Time         about {duration(seconds)} in all, at {round_seconds:.2g} s a round"
    lengths = {report.client: sum(report.lengths) for report in reports}
    steps = _expected_steps(
        config, before, record["env_steps"] - first.env_steps, lengths, evaluations
    )
    if words := steps_in_words(config, steps):
        yield f"Steps        about {words}"


def _evaluations(config: Config) -> int:
    """Return how many sets of episodes a client plays in a run, with those of the references."""
    if not (every := config.evaluation.every):
        return 0
    of_the_start = config.starts_from != "random"
    confirmations = 1 + ("controller" in config.references)
    in_training = math.ceil(config.federation.rounds / every)
    return of_the_start + in_training + len(config.references) + confirmations


def _expected_steps(
    config: Config,
    before: Mapping[int, Sequence[int]],
    second_round: int,
    lengths: Mapping[int, int],
    evaluations: int,
) -> Iterator[tuple[float, float, float]]:
    """Yield each client's steps in the whole run, if its episodes stay as long as they are now.

    Args:
        config: The run's settings.
        before: Each client's steps up to the second round, by their purpose.
        second_round: The steps of all clients in that round.
        lengths: The steps of one evaluation, for the clients that played one.
        evaluations: How many a client plays in all, with those of the references.
    """
    rounds = range(1, config.federation.rounds + 1)
    population = config.population
    planned = sum(map(config.steps_in, rounds)) / config.steps_in(2)
    training = second_round * planned / count_trained(population)
    apart = held_out(population)
    usual = fmean(lengths.values()) if lengths else 0
    for client in range(population.clients or 0):
        start, _, evaluated = before.get(client, (0, 0, 0))
        evaluated += evaluations * lengths.get(client, round(usual))
        yield start, 0 if client in apart else training, evaluated


def _warnings(send: Dispatcher) -> Iterator[str]:
    for warning, about in send.warnings.items():
        noun = "Clients" if len(about) > 1 else "Client"
        yield f"Warning      {noun} {', '.join(map(str, about))}: {warning}"


@contextmanager
def _unlogged(warnings: Collection[str]) -> Iterator[None]:
    """Keep these warnings out of the log, as the findings list them, unless the check fails."""
    kept: list[logging.LogRecord] = []

    def is_other(record: logging.LogRecord) -> bool:
        if is_warning := any(warning in record.getMessage() for warning in warnings):
            kept.append(record)
        return not is_warning

    log.addFilter(is_other)
    try:
        yield
        kept.clear()
    finally:
        log.removeFilter(is_other)
        for record in kept:
            log.handle(record)
