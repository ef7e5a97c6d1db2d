"""Commands for real sites: a coordinator that invites, and sites that join."""

import json
import signal
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedrac.cli.options import (
    Context,
    Design,
    Folder,
    Kwargs,
    Settings,
    Wrappers,
    context_in,
    kwargs_in,
    overrides,
    wrappers_in,
)
from fedrac.cli.train import print_outcome
from fedrac.core.errors import BadInput, import_extra

SITE = "The site's number or name."


HEADINGS = ["site", "name", "state", "last heard", "task", "group", "not summed, because"]
UNITS = ((86_400, "d"), (3600, "h"), (60, "min"))


def serve(
    source: Design,
    out: Annotated[Path, Option(metavar="DIR", help="The run's folder. A served run resumes.")],
    host: Annotated[
        str | None, Option("--host", help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help="The port.", show_default="a free one")
    ] = None,
    url: Annotated[
        str | None, Option(metavar="https://HOST:PORT", help="What sites call, if it differs.")
    ] = None,
    certificate: Annotated[
        Path | None, Option(metavar="FILE", help="Your own PEM certificate.")
    ] = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="That certificate's key.")] = None,
    settings: Settings = None,
) -> None:
    """Coordinate real sites. Writes an invitation for each as DIR/invites/ID.toml."""
    import_extra("fedrac.sites.backend", "sites")
    from fedrac.config import load_config
    from fedrac.runs.serve import serve
    from fedrac.sites.backend import Endpoint

    config = load_config(source, overrides(settings))
    print_outcome(serve(config, out, Endpoint(host, port, url, certificate, key)))


def join(
    invitation: Annotated[Path, Argument(metavar="INVITE_FILE", help="From the coordinator.")],
    env: Annotated[str, Option(metavar="ID|MODULE:CALLABLE", help="This site's environment.")],
    kwargs: Kwargs = None,
    wrappers: Wrappers = None,
    context: Context = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Where to keep the latest policy and, once the run has ended, the best.",
            show_default="policy.safetensors",
        ),
    ] = None,
    last: Annotated[
        bool, Option("--last", help="Let --out end as the last policy, not the best.")
    ] = False,
    folder: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where to keep this site's metrics, and all that it needs to go on alone.",
            show_default="site-ID, beside --out",
        ),
    ] = None,
    max_noise: Annotated[
        float | None,
        Option(
            metavar="STD", help="The most exploration noise, where 1 is half an action's range."
        ),
    ] = None,
    proxy: Annotated[
        str | None,
        Option(
            metavar="URL", help='An HTTP proxy, or "" for none.', show_default="as in HTTPS_PROXY"
        ),
    ] = None,
    keep_alive: Annotated[
        bool, Option("--keep-alive", help="Let episodes carry on from round to round.")
    ] = False,
    timeout: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="A step that takes longer counts as a hang.",
            show_default="the run's, or 60",
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="CHECK", help="Overrule this check of the environment. Repeatable."),
    ] = None,
    patience: Annotated[
        float, Option(metavar="SECONDS", help="How long to try a coordinator that is silent.")
    ] = 86_400,
    loss: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="This site's copy of the run's own loss.")
    ] = None,
    learner: Annotated[
        str, Option(metavar="MODULE:NAME", help="This site's copy of the run's own learner.")
    ] = "ppo",
    network: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="This site's copy of the run's own network.")
    ] = None,
    transform: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="What changes this site's reports.")
    ] = None,
    codec: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="This site's copy of the run's own codec.")
    ] = None,
    controller: Annotated[
        str | None,
        Option(metavar="MODULE:CALLABLE", help="This site's controller, for the policy to beat."),
    ] = None,
    guard: Annotated[
        str | None,
        Option(metavar="MODULE:CALLABLE", help="While it says so, this site's controller acts."),
    ] = None,
    max_correction: Annotated[
        float | None,
        Option(
            metavar="X",
            help="The farthest from the controller's action, where 1 is half an action's range.",
        ),
    ] = None,
    allow_random: Annotated[
        bool,
        Option("--allow-random", help="Join a run that starts at random, despite --controller."),
    ] = False,
    logs: Annotated[
        Path | None, Option(metavar="FILE", help="This site's recorded steps. They stay here.")
    ] = None,
    logs_settings: Annotated[
        list[str] | None,
        Option(
            "--logs-set",
            metavar="KEY=VALUE",
            help="This site's own setting of [logs], such as reward=rules:pay. Repeatable.",
        ),
    ] = None,
    score_random: Annotated[
        bool,
        Option("--score-random", help="Also let a random and an untrained policy be scored here."),
    ] = False,
    require: Annotated[
        str | None,
        Option(metavar="secure-aggregation", help="Refuse a coordinator whose run goes without."),
    ] = None,
    limits: Annotated[
        list[str] | None,
        Option(
            "--limit",
            metavar="KEY=N",
            help="The most to accept: weights=2000000, steps=100000, epochs=100, episodes=100 or "
            "activations=100000000. Repeatable.",
        ),
    ] = None,
) -> None:
    """Take part in a served run. The environment and its trajectories stay here."""
    import_extra("httpx", "sites")
    from fedrac.backends.text_arguments import with_text_arguments
    from fedrac.config.sources import build_config
    from fedrac.sites.invitation import read_invitation
    from fedrac.sites.link import Link
    from fedrac.sites.settings import limits_from
    from fedrac.sites.site import take_part

    if not (patience >= 0 and (timeout is None or 0 < timeout <= 1e6)):
        raise BadInput("--patience should be 0 or more, and --timeout above 0, up to 1e6.")
    if not (max_noise is None or 0 < max_noise < 1e6):
        raise BadInput("--max-noise should be above 0. 0.1 is a twentieth of an action's range.")
    if not (max_correction is None or 0 < max_correction < 1e12):
        raise BadInput(
            "--max-correction should be above 0. 0.1 is a twentieth of an action's range."
        )
    if (guard or max_correction) and not controller:
        raise BadInput("--guard and --max-correction fall back on a controller. Add --controller.")
    if require not in (None, "secure-aggregation"):
        raise BadInput("--require takes only secure-aggregation.")
    own = {"population.env": env, "population.keep_alive": keep_alive}
    own |= {} if timeout is None else {"population.timeout": timeout}
    own |= {"population.kwargs": kwargs_in(kwargs), "population.allow": allow or []}
    own |= {"population.wrappers": wrappers_in(wrappers)}
    own |= {"ppo.loss": loss, "federation.transform": transform, "federation.codec": codec}
    own |= {"federation.learner": learner, "network.module": network}
    own |= {"population.controller": controller, "logs.path": logs}
    own |= {f"logs.{name}": value for name, value in overrides(logs_settings).items()}
    own |= {"evaluation.references": ["controller", "untrained", "random"]} if score_random else {}
    own |= {"privacy.secure_aggregation": bool(require)}
    own |= {"site.folder": folder, "site.max_noise": max_noise}
    own |= {"safety.guard": guard, "site.max_correction": max_correction}
    own |= {"site.allow_random": allow_random}
    own |= {"site.context": context_in(context) or None}
    allowed = limits_from(overrides(limits))
    invited = read_invitation(invitation)
    config = with_text_arguments(build_config({}, own))
    for stop in (signal.SIGHUP, signal.SIGQUIT):  # so as to wait for the environment to close
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    with Link(invited, patience, proxy) as link:
        print(take_part(link, config, out, allowed, last=last))


def invite(
    folder: Folder,
    site: Annotated[str | None, Argument(metavar="[ID]", help=SITE)] = None,
    new: Annotated[
        bool, Option("--new", help="Add one more site, also while the run goes on.")
    ] = False,
    name: Annotated[str | None, Option(metavar="TEXT", help="What to call the site.")] = None,
) -> None:
    """Invite one more site, or replace a site's invitation. Its old one then stops working."""
    from fedrac.sites import groups, roster

    if new == (site is not None):
        raise BadInput("Give either a site's number or name, or --new for one more site.")
    groups.check_invitation(folder, site)
    print(roster.invite(folder, site, name))


def revoke(
    folder: Folder,
    site: Annotated[str, Argument(metavar="ID", help=SITE)],
    regroup: Annotated[
        bool,
        Option("--regroup", help="Under secure aggregation, let the rest of its group go on."),
    ] = False,
) -> None:
    """Shut a site out of a served run, also while the run goes on."""
    from fedrac.sites import groups

    print(groups.revoke(folder, site, regroup))


def status(
    folder: Folder,
    as_json: Annotated[bool, Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show a served run's sites: who is connected, who is late, and when each was last heard."""
    from fedrac.sites.status import read_status

    found = read_status(folder)
    print(json.dumps(found) if as_json else status_text(found))


def status_text(status: dict[str, Any]) -> str:
    """Return a served run's sites as a table for the terminal."""
    sites = status["sites"]
    now = status["time"]
    where = f"listening at {status['url']}" if status["running"] else "not running"
    done = f", with {status['round']} of {status['rounds']} rounds done" if status["rounds"] else ""
    counts = Counter(site["state"] for site in sites).most_common()
    rows = [HEADINGS, *(_row(site, now) for site in sites)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = list(map(_padded, columns))
    return "\n".join(
        [
            f"The coordinator is {where}{done}.",
            f"Sites: {', '.join(f'{count} {state}' for state, count in counts)}\n",
            *("  ".join(row).rstrip() for row in zip(*padded, strict=True)),
        ]
    )


def _padded(column: tuple[str, ...]) -> list[str]:
    width = max(map(len, column))
    return [cell.ljust(width) for cell in column]


def _row(site: dict[str, Any], now: float) -> list[str]:
    heard = f"{_span(now - site['last_heard'])} ago" if site["last_heard"] else "never"
    task = f"{site['task']}, for {_span(now - site['task_since'])}" if site["task"] else ""
    group = ",".join(map(str, site.get("group") or ()))
    reason = site.get("sits_out") or ""
    return [str(site["id"]), site["name"] or "", site["state"], heard, task, group, reason]


def _span(seconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in UNITS if seconds >= 2 * size), (1, "s"))
    return f"{max(0, seconds) // size:.0f} {unit}"
