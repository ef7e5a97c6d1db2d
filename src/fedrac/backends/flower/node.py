"""A node's answer to one message. It names its own environment, in its --node-config."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.flower import Envelope
from fedrac.backends.local import processes
from fedrac.config.base import MAX_CLIENTS
from fedrac.config.sources import build_config
from fedrac.core.errors import BadInput, RunFailed, nearest
from fedrac.sites import wire
from fedrac.sites.descriptions import decode_spaces, encode_spaces
from fedrac.sites.participant import Owner, Participant
from fedrac.sites.protocol import VERSION, Malformed
from fedrac.sites.settings import limits_from
from fedrac.sites.site_store import Output

log = logging.getLogger("fedrac")

PREFIX = "fedrac."
SETTINGS = {
    "env": "population.env",
    "timeout": "population.timeout",
    "allow": "population.allow",
    "controller": "population.controller",
    "loss": "ppo.loss",
    "learner": "federation.learner",
    "network": "network.module",
    "transform": "federation.transform",
    "folder": "site.folder",
    "max-noise": "site.max_noise",
    "guard": "safety.guard",
    "max-correction": "site.max_correction",
    "allow-random": "site.allow_random",
    "import-path": "import_path",
}
GROUPS = ("kwarg", "context", "limit", "wrapper")


def answer(
    node_config: Mapping[str, Any],
    envelope: Envelope,
    open_backend: OpenBackend = partial(processes, workers=1),  # noqa: B008
) -> Envelope:
    """Return a node's reply to `envelope`.

    Why a node refuses stays in its own log, since Flower would send on the text of an exception.
    """
    if not any(key.startswith(PREFIX) for key in node_config):
        return {"kind": "bystander"}
    try:
        return _answer(*_owner(node_config), envelope, open_backend)
    except (BadInput, RunFailed, Malformed, OSError) as error:
        log.error(f"fedrac cannot take part on this node: {error}")
        return {"kind": "refusal"}


def _answer(site: int, owner: Owner, envelope: Envelope, open_backend: OpenBackend) -> Envelope:
    run = str(envelope["run"])
    kind = envelope["kind"]
    config = owner.accept(_bytes(envelope, "settings"), run, site)[1]
    spaces = None if kind == "hello" else decode_spaces(_bytes(envelope, "spaces"))
    with open_backend(config, [{}] * (site + 1)) as backend:
        participant = Participant(owner, run, site, config, backend, spaces)
        if kind == "hello":
            own: Envelope = {"site": site, "spaces": encode_spaces(participant.spaces)}
            players = ",".join(config.references)
            return own | {"kind": kind, "protocol": VERSION, "players": players}
        participant.store.open()
        task = participant.receive(_bytes(envelope, "task"), _text(envelope, "imitation"))
        if kind == "final":
            best = _bytes(envelope, "best"), _text(envelope, "best-imitation")
            participant.finish(_bytes(envelope, "policy"), *best)
            return {"kind": kind}
        outcome = participant.run(task)
    return {"kind": kind, "report": wire.encode_outcome(outcome, config)}


def _owner(node_config: Mapping[str, Any]) -> tuple[int, Owner]:
    """Return the site's number and its owner's choices. The keys are `fedrac join`'s flags."""
    given = {k.removeprefix(PREFIX): x for k, x in node_config.items() if k.startswith(PREFIX)}
    site = given.pop("site", None)
    out = given.pop("out", None)
    last = given.pop("last", False)
    if not isinstance(last, bool):
        raise BadInput(f"{PREFIX}last is true or false.")
    if type(site) is not int or not 0 <= site < MAX_CLIENTS or "env" not in given:
        raise BadInput('--node-config needs fedrac.site=NUMBER, from 0, and fedrac.env="ENV".')
    groups: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
    own = {}
    for key, value in given.items():
        group, _, name = key.partition(".")
        if group in groups and name:
            groups[group][name] = value
        elif key in SETTINGS:
            own[SETTINGS[key]] = value
        else:
            grouped = [f"{group}.{name or 'NAME'}" for group in GROUPS]
            known = [*SETTINGS, "site", "out", "last", *grouped]
            raise BadInput(f"--node-config has no {PREFIX}{key}. {nearest(key, known)}")
    own |= {"population.kwargs": groups["kwarg"], "site.context": groups["context"] or None}
    own |= {"population.allow": str(own.get("population.allow", "")).replace(",", " ").split()}
    own |= {"population.wrappers": list(groups["wrapper"].values())}
    output = Output(None if out is None else Path(str(out)), last)
    return site, Owner(build_config({}, own), output, limits_from(groups["limit"]))


def _text(envelope: Envelope, name: str) -> str:
    return _bytes(envelope, name).decode(errors="replace")


def _bytes(envelope: Envelope, name: str) -> bytes:
    if not isinstance(content := envelope.get(name), bytes):
        raise Malformed(f"the message has no {name}")
    return content
