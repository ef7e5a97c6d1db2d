"""Run a study, or what is missing of it, and write up its results."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrac.core.errors import BadInput
from fedrac.store.folder import RunFolder, locked
from fedrac.study.folder import StudyFolder
from fedrac.study.outputs import Study, write_outputs
from fedrac.study.plan import plan_study
from fedrac.study.runner import follow, is_finished, launched
from fedrac.study.spec import read_spec

log = logging.getLogger("fedrac")


def run_study(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> Study:
    """Run a study from a preset's name or a file. Runs that `out` holds already are reused.

    `settings` overrides any setting by its dotted name, such as "study.seeds". A run that fails
    raises nothing: its row in the summary has the status "failed".
    """
    folder = StudyFolder(Path(out))
    if RunFolder(folder.path).holds_a_run():
        raise BadInput(f"{folder.path} holds a single run. Choose another folder for the study.")
    manifest, jobs = plan_study(read_spec(source, settings), folder.runs)
    existed = folder.path.exists()
    with locked(folder.path):
        pending = [job for job in jobs if not is_finished(job)]
        try:
            with launched(pending, workers, scheduler) as endings:
                folder.write_manifest(manifest)
                follow(pending, endings, len(jobs) - len(pending), progress)
        except KeyboardInterrupt:
            log.warning("Interrupted. The same command continues the study.")
            raise
        except BadInput:
            if not existed:
                RunFolder(folder.path).remove_if_bare()
            raise
        return write_outputs(folder)
