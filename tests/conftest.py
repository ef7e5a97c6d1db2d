import gc
import os
import pickle
import tempfile
from contextlib import nullcontext
from pathlib import Path

# Before fedrac is imported. One cache for the whole suite, and never the user's own.
os.environ["FEDRAC_CACHE"] = str(Path(tempfile.gettempdir(), f"fedrac-tests-{os.getuid()}"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from fedrac.backends import local
from fedrac.backends.pool import Pool, pickled
from fedrac.core.runtime import prepare_process

prepare_process()
gc.set_threshold(50_000, 20, 20)  # JAX's caches make each full collection slow
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report


class PoolInThisProcess(nullcontext):
    def __init__(self, build):
        super().__init__(self)
        self.answer = pickle.loads(pickled(build))()

    def run(self, jobs, homes=None):
        return [(index, 0, self.answer(job)) for index, job in enumerate(jobs)]

    def __exit__(self, *_):
        self.answer.close()


@pytest.fixture
def no_workers(monkeypatch):
    """Run clients in this process, for a test that is not about workers. They start slowly."""

    def pool(size, build, closing_time=0, most=0):
        is_a_sites = closing_time > 0  # its worker holds a lock until it exits
        return Pool(size, build, closing_time) if is_a_sites else PoolInThisProcess(build)

    monkeypatch.setattr(local, "Pool", pool)
