"""Make a backend of anything that runs jobs on workers, and can be told which worker."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedrac.backends.pool import Crash
from fedrac.federation.messages import Backend, Failure, Outcome, Task

# (jobs, the workers that some are tied to) → (a job's index, its worker, its result)
Runner = Callable[[Sequence[Task], dict[int, Any]], Iterable[tuple[int, Any, Outcome | Crash]]]


def routed(
    run: Runner, annotate: Callable[[Failure, Any], Failure] = lambda failure, worker: failure
) -> Backend:
    """A pinned task goes to the worker on which its client last trained."""
    last_trained: dict[int, Any] = {}

    def backend(tasks: Sequence[Task]) -> list[Outcome]:
        homes = {
            job: last_trained[task.client]
            for job, task in enumerate(tasks)
            if task.pinned and task.client in last_trained
        }
        outcomes = []
        for job, worker, result in run(tasks, homes):
            if tasks[job].kind in ("train", "demonstrate"):
                last_trained[tasks[job].client] = worker
            if isinstance(result, Crash):
                result = Failure(tasks[job].client, result.cause, result.traceback)
            outcomes.append(annotate(result, worker) if isinstance(result, Failure) else result)
        return outcomes

    return backend
