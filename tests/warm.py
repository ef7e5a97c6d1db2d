"""Run `python -m fedrac …` or a script in a fork of a process that has done the imports already.

It is a real process, with its own id, signals and exit code, and starts a second sooner.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("fedrac.cli", "fedrac.runs.check", "fedrac.runs.evaluate", "fedrac.runs.serve"),
        *("fedrac.personal.run", "fedrac.study.run", "fedrac.report.run_page"),
        *("fedrac.sites.site", "fedrac.sites.backend", "gymnasium", "distributed"),
    ]
)


class WarmProcess:
    """The part of `subprocess.Popen` that the tests use. `arguments` are those after `python`."""

    def __init__(self, arguments, stdout, stderr, cwd=None, env=None):
        self.args = list(map(str, arguments))
        for log in (stdout, stderr):
            Path(log).touch()
        place = str(cwd or Path.cwd()), dict(env or os.environ)
        self._process = CONTEXT.Process(target=_run, args=(self.args, stdout, stderr, *place))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, sign):
        if self.poll() is None:
            os.kill(self.pid, sign)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, stdout, stderr, cwd, env):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, log in ((1, stdout), (2, stderr)):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), number)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite may run under nohup
    multiprocessing.set_start_method(None, force=True)
    sys.path.remove(str(Path(__file__).parent))  # a command finds users' modules by itself
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")
