"""Time a masked evaluation: all the work of the coordinator and of every site, but the episodes.

python benchmarks/masks.py [SITES]
"""

import sys
import time

from fedrac.config import Config
from fedrac.core.spaces import Spaces
from fedrac.federation.server.initial import initial_state
from fedrac.privacy.masking import Masking
from fedrac.runs.loop import coordinator_for
from fedrac.runs.resolve import resolve

PENDULUM = Spaces(
    {"kind": "Box", "shape": [3]},
    {"kind": "Box", "shape": [1], "low": [-2.0], "high": [2.0], "dtype": "float32"},
)


def play(task):
    """Pretend that site n earns n."""
    return task.answer(metrics={"return": float(task.client), "episodes": 3.0}, spaces=PENDULUM)


def measure(sites):
    config = Config(population={"clients": sites}, privacy={"secure_aggregation": True})
    config, clients = resolve(config, [{}] * sites)
    masking = Masking(config)
    coordinator = coordinator_for(config, clients, lambda tasks: [masking(t, play) for t in tasks])
    state = initial_state(coordinator.send)
    started = time.process_time()
    [total], _ = coordinator.evaluate(state)
    seconds = time.process_time() - started
    print(f"{len(total.summed)} sites summed in {seconds:.2f} s of CPU")
    print(f"mean return {total.metrics['return']:g}, where the true one is {(sites - 1) / 2:g}")


if __name__ == "__main__":
    measure(int(sys.argv[1]) if len(sys.argv) > 1 else 255)
