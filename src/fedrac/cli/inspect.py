"""Commands that read a finished run."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedrac
from fedrac.cli.options import (
    Best,
    Client,
    Context,
    Env,
    Folder,
    Kwargs,
    Last,
    Settings,
    Trained,
    Workers,
    Wrappers,
    context_in,
    overrides,
    own_environment,
)
from fedrac.core.errors import BadInput
from fedrac.core.terminal import escape_controls


def evaluate(
    folder: Trained,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes for each client.")] = None,
    sample: Annotated[bool, Option("--sample", help="Sample actions, not the mean.")] = False,
    best: Best = False,
    last: Last = False,
    settings: Settings = None,
    as_json: Annotated[bool, Option("--json", help="Print every client's return as JSON.")] = False,
    video: Annotated[
        Path | None,
        Option(metavar="FILE", help="Record an episode as .mp4 or .gif. It needs the video extra."),
    ] = None,
    client: Annotated[str, Option(metavar="NAME|N", help="The client that --video shows.")] = "0",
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
        last=last,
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
    onnx: Annotated[Path | None, Option(metavar="FILE", help="Write an ONNX model here.")] = None,
    c: Annotated[Path | None, Option("--c", metavar="FILE", help="Write a C header here.")] = None,
    client: Client = None,
    context: Context = None,
    best: Best = False,
    last: Last = False,
) -> None:
    """Write the policy as an ONNX model or a C header, with its normalisation and bounds.

    With --client it is that client's own policy, with its context built in.
    """
    from fedrac.models.export.c_header import export_c
    from fedrac.models.export.onnx import export_onnx
    from fedrac.report.cautions import cautions_for
    from fedrac.runs.trained import policy_for

    if not (onnx or c):
        raise BadInput("Say what to write: --onnx FILE, --c FILE, or both.")
    if onnx and (onnx.is_dir() or not onnx.parent.is_dir() or onnx.suffix == ".safetensors"):
        raise BadInput(f"{onnx} should be an .onnx file, in a folder that exists.")
    if c and (c.is_dir() or not c.parent.is_dir() or c.suffix not in (".h", ".hpp")):
        raise BadInput(f"{c} should be an .h file, in a folder that exists.")
    policy = policy_for(folder, client, best, last)
    policy = policy.given(**context_in(context)) if context else policy
    if c:
        export_c(policy, c)
    if onnx:
        export_onnx(policy, onnx)
    for caution in cautions_for(policy, folder, client, best, last):
        print(f"Warning: {escape_controls(caution)}", file=sys.stderr)
    print(*filter(None, [onnx, c]), sep="\n")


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
