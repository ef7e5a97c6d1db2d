"""Commands that read a finished run."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedrac
from fedrac.cli.options import (
    Best,
    Context,
    Env,
    Folder,
    Kwargs,
    Settings,
    Trained,
    Workers,
    Wrappers,
    overrides,
    own_environment,
)
from fedrac.core.errors import BadInput


def evaluate(
    folder: Trained,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes for each client.")] = None,
    sample: Annotated[bool, Option("--sample", help="Sample actions, not the mean.")] = False,
    best: Best = False,
    settings: Settings = None,
    as_json: Annotated[bool, Option("--json", help="Print every client's return as JSON.")] = False,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Record an episode as .mp4 or .gif.")
    ] = None,
    client: Annotated[int, Option(metavar="N", help="The client that --video shows.")] = 0,
    env: Env = None,
    kwargs: Kwargs = None,
    wrappers: Wrappers = None,
    context: Context = None,
    workers: Workers = None,
) -> None:
    """Score a run's policy. With --set population.seed=1, on a new draw from its ranges."""
    from fedrac.cli.scores import evaluation_lines

    result = fedrac.evaluate(
        folder,
        episodes=episodes,
        sample=sample,
        best=best,
        settings=overrides(settings) | own_environment(kwargs, wrappers, context),
        env=env,
        workers=workers,
        video=video,
        video_client=client,
    )
    print(json.dumps(result, allow_nan=False) if as_json else "\n".join(evaluation_lines(result)))
    if video:
        print(f"Wrote {video}", file=sys.stderr)


def export(
    folder: Folder,
    onnx: Annotated[Path, Option(metavar="FILE", help="Where to write the model.")],
    client: Annotated[
        int | None, Option(metavar="ID", help="This client's policy, with its context built in.")
    ] = None,
    context: Context = None,
    best: Best = False,
) -> None:
    """Write the policy as an ONNX model, with its normalisation and action bounds."""
    from fedrac.models.export import export_onnx
    from fedrac.runs.export import policy_for

    if onnx.is_dir() or not onnx.parent.is_dir() or onnx.suffix == ".safetensors":
        raise BadInput(f"{onnx} should be an .onnx file, in a folder that exists.")
    policy = policy_for(folder, client, best)
    export_onnx(policy.given(**overrides(context)) if context else policy, onnx)
    print(onnx)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's or a study's folder.")],
) -> None:
    """Write DIR/report.html, one page that needs no other file."""
    from fedrac.personal.page import write_personal_report
    from fedrac.report.run_page import write_run_report
    from fedrac.store.personal import PersonalFolder
    from fedrac.study.folder import StudyFolder
    from fedrac.study.outputs import write_outputs

    if (study := StudyFolder(folder)).manifest.is_file():
        write_outputs(study)
        print(study.report)
    elif (personal := PersonalFolder(folder)).manifest.is_file():
        print(write_personal_report(personal))
    else:
        print(write_run_report(folder))
