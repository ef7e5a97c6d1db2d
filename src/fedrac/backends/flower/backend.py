"""The backend whose clients are a Flower federation's nodes."""

import hashlib
import logging
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from fedrac.backends.flower import Envelope
from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Failure, Outcome
from fedrac.federation.server.availability import Availability, Membership
from fedrac.federation.server.participation import quorum
from fedrac.federation.state import State
from fedrac.federation.tasks import Backend, Describe, Score, Task
from fedrac.population.clients import Params, count_trained, trainable
from fedrac.sites import wire
from fedrac.sites.descriptions import decode_spaces, encode_spaces
from fedrac.sites.handout import Handout, encode_imitation, encode_networks
from fedrac.sites.protocol import VERSION, Malformed
from fedrac.sites.roster import note_begun, open_identity
from fedrac.sites.settings import check_diagnostics, encode_settings
from fedrac.store.folder import RunFolder

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_BETWEEN_HELLOS = 600  # to a node that did not join


class Courier(Protocol):
    """All that fedrac needs of Flower."""

    def nodes(self) -> Sequence[int]:
        """Return the nodes that are online."""

    def send(self, envelopes: Mapping[int, Envelope], seconds: float) -> Mapping[int, Envelope]:
        """Send each node its envelope, and return the replies that come within `seconds`."""


class _Member(NamedTuple):
    node: int
    players: list[str]  # the references that it will score


@contextmanager
def at_nodes(
    config: Config, clients: Sequence[Params], folder: Path, courier: Courier
) -> Iterator[Backend]:
    """Yield a backend whose sites are the Flower nodes that `courier` reaches."""
    run = RunFolder(folder)
    state = run.read_state(config) if run.checkpoint.exists() else None
    check_diagnostics(config, state.spaces if state else None)
    nodes = _Nodes(config, courier, folder, state.spaces if state else None)
    nodes.gather(config.sites.deadline if state else config.sites.wait)
    yield nodes
    nodes.hand_out(run.read_state(config), Handout(run, config))


class _Nodes(Availability):
    def __init__(self, config: Config, courier: Courier, folder: Path, spaces: Spaces | None):
        self.config = config
        self.courier = courier
        self.spaces = spaces
        self.availability = self
        self._sites = range(config.population.clients or 0)
        self._members: dict[int, _Member] = {}
        self._greeted: dict[int, float] = {}
        place = f"{socket.gethostname()}:{folder.resolve()}"
        self._run = open_identity(folder, earlier=hashlib.sha256(place.encode()).hexdigest())
        self._folder = folder
        self._latest: State | None = None
        self._settings = encode_settings(config, 0)  # a node knows its own number

    def gather(self, seconds: float) -> None:
        """Wait for every site. Once that time is up, the first round asks for its quorum."""
        end = time.monotonic() + seconds
        log.warning(f"Waiting for nodes with fedrac.site from 0 to {len(self._sites) - 1}.")
        while self._absent() and time.monotonic() < end:
            time.sleep(SECONDS_BETWEEN_LOOKS)
        check_diagnostics(self.config, self.spaces)

    def membership(self) -> Membership:
        population = self.config.population
        end = time.monotonic() + self.config.sites.deadline
        trained = count_trained(population)
        needed = quorum(self.config, min(trained, self.config.federation.clients_per_round or 1))
        while trained - len(trainable(population, absent := self._absent())) < needed:
            if time.monotonic() >= end:
                raise RunFailed(
                    f"federation.quorum needs {needed} sites for a round, and {len(absent)} of the "
                    f"{len(self._sites)} have no node online, the first being site {min(absent)}."
                )
            time.sleep(SECONDS_BETWEEN_LOOKS)
        return Membership({}, absent)

    def __call__(self, tasks: Sequence[Task]) -> Sequence[Outcome]:
        present = self._present()
        answers = {task.client: self._known_answer(task, present) for task in tasks}
        sent = [task for task in tasks if not answers[task.client]]
        start = encode_imitation(self._latest).encode()
        contents = {t.client: {"task": wire.encode_task(t), "imitation": start} for t in sent}
        replies = self._send("task", contents)
        return [answers[t.client] or _outcome(self.config, t, replies.get(t.client)) for t in tasks]

    def publish(self, state: State) -> None:
        if self._latest is None:
            note_begun(self._folder, self._run)
        self._latest = state

    def hand_out(self, last: State, handout: Handout) -> None:
        """Send each site its last networks, its best ones, and its own final policy."""
        contents = {
            site: {
                "task": encode_networks(last, site),
                "imitation": encode_imitation(last).encode(),
                "best": encode_networks(handout.best, site) if handout.best else b"",
                "best-imitation": encode_imitation(handout.best).encode(),
                "policy": handout.policy(site),
            }
            for site in sorted(self._present())
        }
        replies = self._send("final", contents)
        if lacking := [s for s in self._sites if replies.get(s, {}).get("kind") != "final"]:
            log.warning(
                f"Sites {lacking!s:.200} lack the final policy. To offer it, run the app again."
            )

    def _known_answer(self, task: Task, present: Mapping[int, _Member]) -> Outcome | None:
        """Return the outcome if it is known without asking, as a message costs seconds."""
        if task.client not in present:
            return Failure(task.client, "it is not connected", absent=True)
        if isinstance(task, Describe):
            return task.answer(spaces=self.spaces)
        if isinstance(task, Score) and task.player not in ("policy", *present[task.client].players):
            return task.answer()
        return None

    def _send(self, kind: str, contents: Mapping[int, Mapping[str, bytes]]) -> dict[int, Envelope]:
        if not (contents and self.spaces):
            return {}
        common = self._envelope(kind) | {"spaces": encode_spaces(self.spaces)}
        nodes = {site: self._members[site].node for site in contents}
        envelopes = {nodes[site]: common | dict(own) for site, own in contents.items()}
        replies = self.courier.send(envelopes, self.config.sites.deadline)
        return {site: replies[node] for site, node in nodes.items() if node in replies}

    def _envelope(self, kind: str) -> Envelope:
        return {"kind": kind, "run": self._run, "settings": self._settings}

    def _present(self) -> dict[int, _Member]:
        online = set(self.courier.nodes())
        return {site: member for site, member in self._members.items() if member.node in online}

    def _absent(self) -> frozenset[int]:
        """Return the missing sites, after greeting new nodes: one that restarts gets a new id."""
        present = self._present()
        now = time.monotonic()
        taken = {member.node for member in present.values()}
        new = [n for n in self.courier.nodes() if n not in taken and self._greeted.get(n, 0) <= now]
        if new and len(present) < len(self._sites):
            hellos = dict.fromkeys(new, self._envelope("hello"))
            replies = self.courier.send(hellos, self.config.sites.deadline)
            for node in new:
                self._greeted[node] = time.monotonic() + SECONDS_BETWEEN_HELLOS
                if fault := self._admit(node, replies.get(node, {})):
                    log.warning(f"Node {node} is left out: {fault}.")
        return frozenset(self._sites).difference(self._present())

    def _admit(self, node: int, reply: Envelope) -> str | None:
        site = reply.get("site")
        described = reply.get("spaces")
        if reply.get("kind") == "bystander":
            return "its --node-config has no fedrac.site"
        if not (isinstance(site, int) and isinstance(described, bytes)):
            return "it cannot take part, and its own log says why"
        if reply.get("protocol") != VERSION:
            return "its fedrac is not the coordinator's version. Upgrade the older one"
        if site not in self._sites or site in self._present():
            return f"fedrac.site={site} is another node's, or is not below {len(self._sites)}"
        try:
            spaces = decode_spaces(described)
        except Malformed as error:
            return f"its spaces are refused: {error}"
        self.spaces = self.spaces or spaces
        if spaces != self.spaces:
            return f"its spaces are not the run's: {spaces.contrast(self.spaces)}"
        self._members[site] = _Member(node, str(reply.get("players")).split(","))
        log.warning(f"Node {node} has joined as site {site}.")
        return None


def _outcome(config: Config, task: Task, reply: Envelope | None) -> Outcome:
    if reply is None:
        return Failure(task.client, "its node failed, or missed sites.deadline", absent=True)
    if not isinstance(report := reply.get("report"), bytes):
        return Failure(task.client, wire.SITE_FAILED)
    try:
        if len(report) > wire.most_report_bytes(task):
            raise Malformed("it is too large")
        return wire.decode_outcome(report, task, config)
    except Malformed as error:
        return Failure(task.client, f"its report is refused: {error}")
