"""Try a run's settings and environment for a moment, and keep nothing."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from fedrac.backends.local import processes
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.terminal import duration
from fedrac.evaluation.references import try_controller
from fedrac.population.maps import check_maps
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve
from fedrac.store.client_states import with_client_states

log = logging.getLogger("fedrac")

TRIED_CLIENTS = 64


def check(config: Config, workers: int | None = None) -> Iterator[str]:
    """Yield findings as they come, and raise BadInput if any client that is tried fails."""
    config, clients = resolve(config)
    check_maps(config, clients)
    rounds = config.federation.rounds
    every = config.evaluation.every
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
            try_controller(coordinator.send, state)
            first, _ = coordinator.run_round(state)  # this one compiles
            started = perf_counter()
            _, record = coordinator.run_round(first)
            round_seconds = perf_counter() - started
        except RunFailed as error:
            raise BadInput(str(error)) from error
        tried = range(0, len(clients), -(-len(clients) // TRIED_CLIENTS))
        # This compiles too. It plays another policy, as no score may enter two masked sums.
        coordinator.evaluate(state, tried[:per_round])
        started = perf_counter()
        coordinator.evaluate(first, tried)
        evaluation_seconds = (perf_counter() - started) * len(clients) / len(tried)
        if failed := coordinator.send.ever_failed:
            raise BadInput(f"These clients fail, as shown above: {sorted(failed)}.")
    yield f"Environment  two rounds ran, and {len(tried)} clients played their episodes"
    for warning, about in coordinator.send.warnings.items():
        noun = "Clients" if len(about) > 1 else "Client"
        yield f"Warning      {noun} {', '.join(map(str, about))}: {warning}"
    yield from (f"Warning      {each}" for each in coordinator.aggregation.start_warnings(state))
    if "noise_multiplier" in record:
        budget = f"ε = {config.privacy.epsilon:g} at δ = {config.privacy.delta:g}"
        yield f"Privacy      {budget} takes a noise multiplier of {record['noise_multiplier']:.3g}"
    if config.privacy.secure_aggregation:
        yield "Privacy      secure aggregation: the coordinator got only masked sums"
    evaluations = -(-rounds // every) + len(config.references) + 1 if every else 0  # 1 confirms
    seconds = start_seconds + rounds * round_seconds + evaluations * evaluation_seconds
    yield f"Time         about {duration(seconds)} in all, at {round_seconds:.2g} s a round"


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
