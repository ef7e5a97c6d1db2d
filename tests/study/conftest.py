import json
import pickle
from contextlib import nullcontext

import pytest
from helpers import SMALL

import fedrac
from fedrac.population.draw import draw_clients
from fedrac.store.folder import RunFolder
from fedrac.study import outputs, runner
from fedrac.study.plan import plan_study
from fedrac.study.spec import read_spec


@pytest.fixture
def study_file(tmp_path):
    def write(text, name="study.toml"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(f'preset = "mountain-cars"\n{text}', encoding="utf-8")
        return path

    return write


@pytest.fixture
def plan(study_file, tmp_path):
    """The manifest and the jobs of a study on the Mountain Cars."""

    def settle(text, settings=None, name="study.toml"):
        return plan_study(read_spec(study_file(text, name), settings), tmp_path / "out" / "runs")

    return settle


@pytest.fixture
def pretend():
    """Leave the metrics of a run that scored `returns`, one a round, and each client's last."""

    def write(job, returns, clients=()):
        job.path.mkdir(parents=True, exist_ok=True)
        cost = {"format_version": 1, "bytes_up": 30, "bytes_down": 20}
        records = [
            cost | {"round": n, "env_steps": 100 * n, "eval_return": mean, "eval_worst": mean - 7}
            for n, mean in enumerate(returns, start=1)
        ]
        if clients:
            absent = [{"client": n, "cause": "hung"} for n, x in enumerate(clients) if x is None]
            scored = [
                {"id": n, "params": params, "return": clients[n]}
                for n, params in enumerate(draw_clients(job.config))
                if clients[n] is not None
            ]
            records[-1]["eval_left_out"] = absent
            evaluation = {"mean_return": returns[-1], "worst_return": returns[-1] - 7}
            RunFolder(job.path).write_evaluation(
                evaluation | {"round": len(returns), "clients": scored, "left_out": absent}
            )
        (job.path / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))

    return write


class PoolOfThisProcess(nullcontext):
    def __init__(self, size, build):
        super().__init__(self)

    def run(self, jobs):
        return ((index, 0, pickle.loads(job)()) for index, job in enumerate(jobs))


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Figures and the start of a worker cost more than these runs, so few tests pay for them."""
    monkeypatch.setattr(outputs, "draw_panel", lambda *_: [])

    def run(source, settings=None, pool=PoolOfThisProcess):
        monkeypatch.setattr(runner, "Pool", pool)
        settings = SMALL | (settings or {})
        return fedrac.run_study(source, tmp_path / "out", settings=settings, workers=1)

    return run
