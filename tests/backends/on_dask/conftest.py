"""A real `dask scheduler` and real `dask worker`s, on loopback, that share no path with us."""

import json
import os
import subprocess
import sys

import pytest
from distributed import Client
from helpers import wait_for


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        card = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port=0", f"--scheduler-file={card}")
        wait_for(lambda: card.exists() and card.read_text().rstrip().endswith("}"))
        self.address = json.loads(card.read_text())["address"]
        self.client = Client(self.address, timeout=60, set_as_default=False)

    def add_worker(self, *options, **environment):
        flags = [self.address, "--nthreads=1", f"--local-directory={self.folder}"]
        return self._start("worker", *flags, *options or ["--no-nanny"], **environment)

    def wait_for_workers(self, count):
        wait_for(lambda: len(self.client.nthreads()) == count)

    def close(self):
        self.client.close()
        for process in self.processes:
            process.kill()
            process.wait()

    def _start(self, role, *options, **environment):
        local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        quiet = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
        with (self.folder / f"{role}-{len(self.processes)}.log").open("w") as log:
            self.processes.append(
                subprocess.Popen(
                    [sys.executable, "-m", "dask", role, *local, *options],
                    cwd=self.folder,
                    env=os.environ | quiet | environment,
                    stdout=log,
                    stderr=log,
                )
            )
        return self.processes[-1]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One worker has a nanny, as `dask worker` gives by default."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add_worker("--nanny")
        cluster.add_worker()
        cluster.wait_for_workers(2)
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def empty_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()
