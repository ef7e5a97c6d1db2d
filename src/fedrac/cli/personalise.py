"""The command that gives each client a policy of its own."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fedrac
from fedrac.cli.options import (
    Best,
    Context,
    Env,
    Kwargs,
    Last,
    Scheduler,
    Settings,
    Trained,
    Workers,
    Wrappers,
    overrides,
    own_environment,
)
from fedrac.core.progress import score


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
    from fedrac.personal.page import gain_in_words
    from fedrac.report.pages import coverage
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
    summary, clients = Summary(**result["summary"]), result["clients"]
    part = coverage([sum(bool(client["episodes"]) for client in clients)], len(clients))
    for name, before, after in (
        ("Mean return", summary.before, summary.after),
        ("Worst client", summary.worst_before, summary.worst_after),
    ):
        print(f"{name:13} {score(before)} before, {score(after)} after  {part}".rstrip())
    print(f"Own policies  {summary.own} of {len(clients)}. {gain_in_words(summary)}")
    print(f"Policies      {out / 'clients'}")
    print(f"Report        {PersonalFolder(out).report}")
