"""Commands that set up, start, continue, try or personalise a run."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedrac
from fedrac.cli.options import (
    Best,
    Context,
    Env,
    Folder,
    Kwargs,
    Last,
    Scheduler,
    Settings,
    Source,
    Trained,
    Workers,
    Wrappers,
    overrides,
    own_environment,
)
from fedrac.core.terminal import score
from fedrac.presets import RUNS, STUDIES, preset_names, preset_text

if TYPE_CHECKING:
    from fedrac.runs.train import Run


def init(folder: Annotated[Path, Argument(metavar="FOLDER", help="Where to write it.")]) -> None:
    """Write a small project that runs at once: an environment, a controller and six clients."""
    from fedrac.runs.project import write_project

    files = write_project(folder)
    print(f"Files         {', '.join(map(str, files))}")
    print(f"Next          fedrac train {shlex.quote(str(files[0]))}")


def presets(name: Annotated[str | None, Argument(help="The preset to print.")] = None) -> None:
    """List the presets, or print one as TOML."""
    if name is not None:
        print(preset_text(name, STUDIES if name in preset_names(STUDIES) else RUNS), end="")
        return
    for command, folder in (("train", RUNS), ("study", STUDIES)):
        print(f"For fedrac {command}:")
        for preset in preset_names(folder):
            print(f"  {preset:26}{preset_text(preset, folder).splitlines()[0].lstrip('# ')}")


def train(
    source: Source,
    order: Annotated[str | None, Option(help="actor-first, critic-first or two-stage.")] = None,
    strategy: Annotated[
        str | None,
        Option(help="fedavg, fedprox, scaffold, fedkl, fedper, clustered or module:name."),
    ] = None,
    rounds: Annotated[int | None, Option(metavar="N", help="How many rounds.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The training seed.")] = None,
    start_from: Annotated[
        Path | None, Option(metavar="DIR", help="Begin with this run's networks, to fine-tune.")
    ] = None,
    last: Annotated[bool, Option("--last", help="With --start-from: its last policy.")] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    settings: Settings = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder.", show_default="runs/NAME")
    ] = None,
) -> None:
    """Train one policy across a population of clients."""
    run = fedrac.train(
        source,
        out,
        order=order,
        strategy=strategy,
        rounds=rounds,
        seed=seed,
        settings=overrides(settings) | ({"start_from": start_from} if start_from else {}),
        last=last,
        workers=workers,
        scheduler=scheduler,
    )
    print_outcome(run)


def resume(
    folder: Folder,
    rounds: Annotated[int | None, Option(metavar="N", help="The new total of rounds.")] = None,
    allow: Annotated[
        list[str] | None, Option(metavar="CHECK", help="Overrule a check from here on. Repeatable.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Continue a run, to the same result as if it had never stopped."""
    run = fedrac.resume(
        folder, rounds=rounds, allow=allow or (), workers=workers, scheduler=scheduler
    )
    print_outcome(run)


def check(source: Source, workers: Workers = None, settings: Settings = None) -> None:
    """Try the settings and the environment, and estimate the run's time. Keeps nothing."""
    from fedrac.config import load_config
    from fedrac.runs.check import check

    for finding in check(load_config(source, overrides(settings)), workers):
        print(finding, flush=True)


def print_outcome(run: "Run") -> None:
    """Print a finished run's scores, its folder, and the command to try next."""
    from fedrac.cli.scores import closing_lines, privacy_lines, start_lines, step_lines, stop_lines
    from fedrac.store.folder import RunFolder

    folder = RunFolder(run.folder)
    config = folder.read_config()
    scores = () if run.mean_return is None else closing_lines(folder, config)
    for line in scores:
        print(line)
    for lines_of in (start_lines, step_lines, stop_lines, privacy_lines):
        for line in lines_of(folder, config):
            print(line)
    print(f"Files         {run.folder}")
    print(f"Next          {folder.command('evaluate' if run.mean_return is None else 'report')}")


def personalise(
    source: Trained,
    out: Annotated[Path, Option(metavar="DIR", help="Gets clients/ID/policy.safetensors.")],
    rounds: Annotated[int, Option(metavar="N", help="Rollouts for each client.")] = 20,
    episodes: Annotated[
        int, Option(metavar="N", help="To choose a client's policy, and as many to measure it.")
    ] = 20,
    best: Best = False,
    last: Last = False,
    seed: Annotated[int | None, Option(metavar="N", help="In place of the run's seed.")] = None,
    env: Env = None,
    kwargs: Kwargs = None,
    wrappers: Wrappers = None,
    context: Context = None,
    settings: Settings = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Fine-tune a policy for each client, and keep it where it beats the shared one."""
    from fedrac.cli.scores import SHOWN_DECISIONS, headed
    from fedrac.personal.page import gain_in_words
    from fedrac.report.pages import coverage
    from fedrac.report.safety import choices_in_words
    from fedrac.store.personal import PersonalFolder, Summary

    result = fedrac.personalise(
        source,
        out,
        rounds=rounds,
        episodes=episodes,
        best=best,
        last=last,
        seed=seed,
        env=env,
        settings=overrides(settings) | own_environment(kwargs, wrappers, context),
        workers=workers,
        scheduler=scheduler,
    )
    summary = Summary(**result["summary"])
    clients = result["clients"]
    part = coverage([sum(bool(client["episodes"]) for client in clients)], len(clients))
    for name, before, after in (
        ("Mean return", summary.before, summary.after),
        ("Worst client", summary.worst_before, summary.worst_after),
    ):
        print(f"{name:13} {score(before)} before, {score(after)} after  {part}".rstrip())
    print(f"Own policies  {summary.own} of {len(clients)}. {gain_in_words(summary)}")
    for line in headed("Decision", choices_in_words(clients, SHOWN_DECISIONS)):
        print(line)
    print(f"Policies      {out / 'clients'}")
    print(f"Report        {PersonalFolder(out).report}")
