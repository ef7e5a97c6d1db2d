"""A site's side of the work, whatever carries its messages: check a task, run it, keep it."""

import logging
import re
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fedrac.compression.downlink import HeldWeights
from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.local import with_local_settings
from fedrac.core.errors import BadInput, RunFailed, import_extra
from fedrac.core.spaces import Spaces
from fedrac.core.terminal import score
from fedrac.evaluation.summary import own_summary
from fedrac.federation.client.noise import check_cap
from fedrac.federation.outcomes import Failure, FailureCode, Outcome, Report
from fedrac.federation.start_tasks import StartTask
from fedrac.federation.state import Imitation
from fedrac.federation.tasks import Backend, Describe, PolicyTask, Score, Task
from fedrac.learners.registry import learner_for
from fedrac.population.clients import Params, show_params
from fedrac.population.context import check_context, context_of, own_context
from fedrac.sites import wire
from fedrac.sites.descriptions import encode_spaces
from fedrac.sites.handout import decode_imitation
from fedrac.sites.private_parts import PrivateParts
from fedrac.sites.protocol import Malformed, printable
from fedrac.sites.settings import (
    RANDOM_START,
    Limits,
    check_limits,
    decode_settings,
    with_the_runs_inputs,
)
from fedrac.sites.site_store import Output, SiteStore
from fedrac.store.client_states import with_client_states
from fedrac.store.site import SiteRecord, site_folder

log = logging.getLogger("fedrac")

FLAGS = {
    "env": "--env",
    "controller": "--controller",
    "timeout": "--timeout",
    "keep_alive": "--keep-alive",
    "wrappers": "--wrapper",
    "kwargs": "--kwarg",
}


@dataclass(frozen=True)
class Owner:
    """What a site's owner has chosen. `config` names the environment."""

    config: Config
    out: Output
    limits: Limits = field(default_factory=Limits)

    def accept(
        self, settings: bytes, coordinator: str, site: int | None = None
    ) -> tuple[int, Config]:
        """Return the site's number, and the run's settings together with its own."""
        client, config = decode_settings(settings, own := self.config)
        if config.privacy.secure_aggregation:
            import_extra("fedrac.privacy.masks", "privacy")
        elif own.privacy.secure_aggregation:
            raise BadInput(
                "This site requires secure aggregation, and the coordinator's run does not use it. "
                "Nothing more is sent. The coordinator must set privacy.secure_aggregation = true."
            )
        client = client if site is None else site
        own_context(config.population.context, own.population.kwargs, own.site.context or {})
        given = Path(own.site.folder) if own.site.folder else None
        folder = site_folder(given, self.out.path, coordinator, client)
        self.out.check_beside(folder)
        return client, with_values(config, {"site": own.site, "site.folder": str(folder)})


class Participant:
    """Checks each task against the site's limits, runs it, and stores what it brings."""

    def __init__(
        self,
        owner: Owner,
        coordinator: str,
        client: int,
        config: Config,
        backend: Backend,
        spaces: Spaces | None = None,
    ) -> None:
        """Prepare a site. Unless its `spaces` are given, its environment is made once."""
        self.config = config
        self.client = client
        self.backend = with_client_states(config, backend, Path(config.site.folder or ""))
        self._limits = owner.limits
        self._warn_once = lru_cache(1024)(log.warning)
        self.spaces = with_the_runs_inputs(config, spaces or self._describe())
        context = self._checked_context()
        if context and not spaces:
            log.warning(
                f"The policy is told {show_params(context)}. The coordinator can work that out "
                "from this site's updates."
            )
        if config.logs.path and config.logs.columns:
            columns = printable(", ".join(config.logs.columns))
            log.warning(f"This site learns from these columns of its log: {columns}.")
        if config.safety.limits and not spaces:
            log.warning(_tallies_that_leave(config))
        check_limits(config, self.spaces, self._limits)
        check_cap(config, self.spaces)
        learner = learner_for(config, self.spaces)
        self.sizes = learner.sizes
        self._private = PrivateParts(Path(config.site.folder or ""), learner.layouts)
        self._held = HeldWeights(config)
        described = encode_spaces(self.spaces).decode()
        membership = SiteRecord(coordinator=coordinator, site=client, spaces=described)
        self.store = SiteStore(config, self.spaces, membership, owner.out)

    def receive(self, body: bytes, imitation: str = "") -> Task:
        """Check a task, and keep the policy that it brings."""
        task, start = self._decode(body, imitation)
        is_random = self.config.sites.start_is_open  # or the coordinator would have sent new terms
        if is_random and self.config.population.controller and not self.config.site.allow_random:
            raise BadInput(RANDOM_START)
        check_limits(with_local_settings(self.config, task.settings), self.spaces, self._limits)
        self.store.keep_policy_in(task, start)
        return task

    def finish(self, policy: bytes, best: bytes = b"", imitation: str = "") -> None:
        """Keep the final policy and, if the run has a `best` one, the networks behind it."""
        task, start = self._decode(best, imitation) if best else (None, None)
        if task is not None and not isinstance(task, PolicyTask):
            raise RunFailed("The coordinator's best policy comes without its networks.")
        self.store.keep_final(policy, task, start, is_whole=not self._private.exist)

    def run(self, task: Task) -> Outcome:
        outcome = self._private.withheld(task, self._run(task))
        self.store.record(task, outcome)
        if isinstance(outcome, Failure):
            if outcome.code != FailureCode.FORGOT:
                cause = with_flags(outcome.cause)
                log.warning(f"{self.occasion(task)} failed: {cause}\n{outcome.detail}".rstrip())
        elif task.ends_round and (earned := outcome.metrics.get("return")) is not None:
            print(f"{self.occasion(task)}: return {score(earned)}", file=sys.stderr, flush=True)
        if not isinstance(outcome, Failure) and outcome.rival and outcome.returns:
            self._judge(task, outcome)
        return outcome

    def _judge(self, task: Task, report: Report) -> None:
        """Keep the site's own verdict, with all of its tallies, and say it if it is the last."""
        summary = own_summary(self.config, report)
        self.store.keep_evaluation(summary | {"round": task.round})
        is_masked = self.config.privacy.secure_aggregation  # where every evaluation may take turns
        if is_masked and not isinstance(task, Score):
            return
        [entry] = summary["clients"]
        scores = f"{score(entry['return'])} against {score(entry['references']['controller'])}"
        broken = "".join(
            f", and breaks the limit on {name}" for name in entry.get("broken_limits", ())
        )
        words = f"Here the policy earns {scores}{broken}. Decision: {entry['decision']}."
        print(printable(words), file=sys.stderr, flush=True)

    def occasion(self, task: Task) -> str:
        if isinstance(task, Score):
            return f"Scoring '{task.player}'"
        if isinstance(task, StartTask):
            if self.config.federation.start == "logs":
                return "Before round 1, the log"
            return f"Before round 1, the {task.player} with exploration {max(task.exploration):.2g}"
        return f"Round {task.round}/{self.config.federation.rounds}, {task.kind}"

    def _checked_context(self) -> Params:
        """Return this site's context. Refuse one that the policy would take for another."""
        context = context_of(self.config, self.config.population.context, {})
        try:
            check_context(self.config.population, self.spaces.told, context)
        except BadInput as error:
            raise BadInput(with_flags(str(error))) from None
        return self.spaces.told.read(context)

    def _decode(self, body: bytes, imitation: str) -> tuple[Task, Imitation | None]:
        try:
            task = wire.decode_task(body, self.client, self.spaces, self.sizes)
            task = self._held.unpack(task)
            return self._private.put_into(task), decode_imitation(imitation)
        except Malformed as error:
            raise RunFailed(f"The coordinator's task is refused: {error}.") from None

    def _describe(self) -> Spaces:
        outcome = self._run(Describe(0, self.client))
        if isinstance(outcome, Failure):
            raise BadInput(f"{with_flags(outcome.cause)}\n{outcome.detail}".rstrip())
        assert outcome.spaces
        return outcome.spaces

    def _run(self, task: Task) -> Outcome:
        [outcome] = self.backend([task])
        if isinstance(outcome, Failure):
            return outcome
        for warning in outcome.warnings:
            self._warn_once(with_flags(warning))
        return outcome


def _tallies_that_leave(config: Config) -> str:
    names = printable(", ".join(config.safety.limited))
    if config.privacy.secure_aggregation:
        return (
            f"This site judges its own limits. These tallies leave it only in masked sums: {names}."
        )
    return f"The run's limits name these tallies, so this site sends them, and no others: {names}."


def with_flags(message: str) -> str:
    """Return a message with the flags of `fedrac join` in place of the settings that they give."""
    message = re.sub(r'([Ss])et population\.allow = \["([\w-]+)"\]', r"\1et --allow \2", message)
    message = message.replace("population.keep_alive = true", "--keep-alive")
    message = message.replace("this client's in logs.path", "this site's with --logs")
    for setting, flag in FLAGS.items():
        message = re.sub(rf"\bpopulation\.{setting}\b", flag, message)
    return message
