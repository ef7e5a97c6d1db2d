import os
import tempfile
from pathlib import Path

# Before fedrac is imported. One cache for the whole suite, and never the user's own.
os.environ["FEDRAC_CACHE"] = str(Path(tempfile.gettempdir(), f"fedrac-tests-{os.getuid()}"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from fedrac.core.runtime import prepare_process

prepare_process()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report
