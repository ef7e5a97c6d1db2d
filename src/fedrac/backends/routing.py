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
    """A pinned task goes to the worker on which its client last trained, or began a masked sum."""
    last_trained: dict[int, Any] = {}
    last_masked: dict[int, Any] = {}

    def backend(tasks: Sequence[Task]) -> list[Outcome]:
        last = last_masked if tasks and tasks[0].kind == "sum" else last_trained
        homes = {j: last[t.client] for j, t in enumerate(tasks) if t.pinned and t.client in last}
        outcomes = []
        for job, worker, result in run(tasks, homes):
            if tasks[job].kind in ("train", "demonstrate"):
                last_trained[tasks[job].client] = worker
            if tasks[job].step == "advertise":
                last_masked[tasks[job].client] = worker
            if isinstance(result, Crash):
                result = Failure(tasks[job].client, result.cause, result.traceback)
            outcomes.append(annotate(result, worker) if isinstance(result, Failure) else result)
        return outcomes

    return backend
