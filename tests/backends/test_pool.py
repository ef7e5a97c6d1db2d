import loky
import pytest
from probes import obeying

from fedrac.backends import worker
from fedrac.backends.pool import Crash, Pool
from fedrac.backends.worker import Usage


@pytest.fixture(autouse=True)
def two_cores_and_8_gb(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(worker, "spare_bytes", lambda: 8 * 10**9)


@pytest.mark.parametrize(
    ("usage", "workers"),
    [
        (Usage(computed=100, waited=30, resident=10**8), 0),
        (Usage(computed=0.01, waited=1, resident=10**8), 0),
        (Usage(computed=1, waited=4, resident=10**8), 10),
        (Usage(computed=1, waited=4, resident=10**9), 4),
        (Usage(computed=0, waited=4, resident=10**6), 64),
    ],
)
def test_waiting_workers_fill_the_cores_within_the_memory(usage, workers):
    assert usage.workers_kept_busy(2) == workers


@pytest.mark.parametrize(("most", "processes"), [(0, 1), (3, 3)])
def test_a_pool_grows_once_its_workers_have_waited(most, processes, monkeypatch):
    monkeypatch.setattr(worker, "LEAST_SECONDS", 0.1)
    with Pool(1, obeying, most=most) as pool:
        assert len({pid for *_, pid in pool.run([0] * 4)}) == 1
        list(pool.run([20]))
        assert len({pid for *_, pid in pool.run([0] * 4)}) == processes


def test_a_death_is_blamed_on_the_one_job_among_those_that_went_together():
    with Pool(1, obeying) as pool:
        results = [(job, result) for job, _, result in pool.run([0, "die", 0], {0: 0, 1: 0, 2: 0})]
    assert [(job, type(result)) for job, result in results] == [(0, int), (1, Crash), (2, int)]
    assert "exit code 3" in results[1][1].cause
