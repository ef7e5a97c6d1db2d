"""Make a backend of anything that runs jobs on workers, and can be told which worker."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedrac.backends.pool import Crash
from fedrac.federation.messages import Backend, Failure, Outcome, Report, Task

# (jobs, the workers that some are tied to) → (a job's index, its worker, its result)
Runner = Callable[[Sequence[Task], dict[int, Any]], Iterable[tuple[int, Any, Outcome | Crash]]]


def routed(
    run: Runner, annotate: Callable[[Failure, Any], Failure] = lambda failure, worker: failure
) -> Backend:
    """A pinned task goes to the worker on which its client last trained, or began a masked sum.

    A client whose environment is kept alive trains on the worker that holds it.
    """
    last_trained: dict[int, Any] = {}
    last_masked: dict[int, Any] = {}
    kept_alive: set[int] = set()

    def is_pinned(task: Task) -> bool:
        return task.pinned or (task.kind in ("train", "collect") and task.client in kept_alive)

    def backend(tasks: Sequence[Task]) -> list[Outcome]:
        last = last_masked if tasks and tasks[0].kind == "sum" else last_trained
        homes = {
            j: last[t.client] for j, t in enumerate(tasks) if is_pinned(t) and t.client in last
        }
        outcomes = []
        for job, worker, result in run(tasks, homes):
            if tasks[job].kind in ("train", "collect", "demonstrate"):
                last_trained[tasks[job].client] = worker
            if tasks[job].step == "advertise":
                last_masked[tasks[job].client] = worker
            if isinstance(result, Report) and result.kept_alive:
                kept_alive.add(result.client)
            if isinstance(result, Crash):
                result = Failure(tasks[job].client, result.cause, result.traceback)
            outcomes.append(annotate(result, worker) if isinstance(result, Failure) else result)
        return outcomes

    return backend
