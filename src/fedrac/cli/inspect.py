"""Commands that read a finished run."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedrac
from fedrac.cli.options import Context, Folder, Settings, Workers, overrides
from fedrac.core.errors import BadInput
from fedrac.core.progress import score

SHOWN_CLIENTS = 10


def evaluate(
    folder: Folder,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes for each client.")] = None,
    sample: Annotated[bool, Option("--sample", help="Sample actions, not the mean.")] = False,
    settings: Settings = None,
    as_json: Annotated[bool, Option("--json", help="Print every client's return as JSON.")] = False,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Record an episode as .mp4 or .gif.")
    ] = None,
    client: Annotated[int, Option(metavar="N", help="The client that --video shows.")] = 0,
    workers: Workers = None,
) -> None:
    """Score a run's policy. With --set population.seed=1, on a new draw from its ranges."""
    result = fedrac.evaluate(
        folder,
        episodes=episodes,
        sample=sample,
        settings=overrides(settings),
        workers=workers,
        video=video,
        video_client=client,
    )
    print(json.dumps(result, allow_nan=False) if as_json else _as_text(result))
    if video:
        print(f"Wrote {video}", file=sys.stderr)


def export(
    folder: Folder,
    onnx: Annotated[Path, Option(metavar="FILE", help="Where to write the model.")],
    client: Annotated[
        int | None, Option(metavar="ID", help="This client's policy, with its context built in.")
    ] = None,
    context: Context = None,
) -> None:
    """Write the policy as an ONNX model, with its normalisation and action bounds."""
    from fedrac.models.export import export_onnx
    from fedrac.runs.export import policy_for

    if onnx.is_dir() or not onnx.parent.is_dir() or onnx.suffix == ".safetensors":
        raise BadInput(f"{onnx} should be an .onnx file, in a folder that exists.")
    policy = fedrac.load_policy(folder) if client is None else policy_for(folder, client)
    export_onnx(policy.given(**overrides(context)) if context else policy, onnx)
    print(onnx)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's or a study's folder.")],
) -> None:
    """Write DIR/report.html, one page that needs no other file."""
    from fedrac.report.run_page import write_run_report
    from fedrac.study.folder import StudyFolder
    from fedrac.study.outputs import write_outputs

    if (study := StudyFolder(folder)).manifest.is_file():
        write_outputs(study)
        print(study.report)
    else:
        print(write_run_report(folder))


def _as_text(result: dict[str, Any]) -> str:
    from fedrac.population.params import show_params

    tallies = [
        name
        for name, value in result.items()
        if isinstance(value, float) and not name.endswith("_return")
    ]
    worst = sorted(result["clients"], key=lambda client: client["return"])[:SHOWN_CLIENTS]
    scored, absent = len(result["clients"]), result.get("left_out", [])
    part = f"  of {scored} in {scored + len(absent)} clients" if absent else ""
    return "\n".join(
        [
            f"Mean return   {score(result['mean_return'])}{part or f'  over {scored} clients'}",
            f"Worst client  {score(result['worst_return'])}{part}",
            *(f"{name.capitalize():13} {result[name]:.3g} an episode" for name in tallies),
            "\nclient     return  (lowest first)",
            *(f"{c['id']:6} {score(c['return']):>10}  {show_params(c['params'])}" for c in worst),
            *(f"{c['client']:6} {'left out':>10}  {c['cause']}" for c in absent[:SHOWN_CLIENTS]),
        ]
    )
