"""`fedrac study`: compare settings over shared seeds."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fedrac
from fedrac.cli.options import Scheduler, Settings, Source, Workers, overrides
from fedrac.errors import RunFailed


def study(
    source: Source,
    out: Annotated[
        Path, Option(metavar="DIR", help="The study's folder. Runs that it holds are reused.")
    ],
    workers: Workers = None,
    scheduler: Scheduler = None,
    settings: Settings = None,
) -> None:
    """Run every arm of a study on every seed, and compare the arms. Run it again to continue."""
    result = fedrac.run_study(
        source, out, settings=overrides(settings), workers=workers, scheduler=scheduler
    )
    print(f"Files  {result.folder}")
    if failed := sum(row["status"] == "failed" for row in result.summary):
        raise RunFailed(
            f"{failed} of {len(result.summary)} runs failed. The report says why, "
            "and the same command tries them again."
        )
