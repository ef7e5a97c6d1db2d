"""What a site keeps for itself as it works: its policy, its networks and its own metrics."""

import logging
import os
import stat
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.files import OWNER_ONLY, replacing, write_atomic
from fedrac.core.seeds import generator
from fedrac.core.spaces import Spaces
from fedrac.federation.client.noise import capped, with_capped_noise
from fedrac.federation.outcomes import Failure, Outcome
from fedrac.federation.server import records
from fedrac.federation.state import Imitation, State
from fedrac.federation.tasks import Calibrate, Evaluate, PolicyTask, Task, Train
from fedrac.learners.registry import as_deployed, learner_for
from fedrac.models.policy import Policy, with_context
from fedrac.models.policy_file import POLICY_FILE, load_policy, save_policy
from fedrac.population.context import context_of
from fedrac.rollouts.trajectory import LEGAL_ACTIONS
from fedrac.sites.protocol import HAS_NONE
from fedrac.store.checkpoint import save_checkpoint
from fedrac.store.folder import RunFolder, policy_in
from fedrac.store.site import (
    EARLIER_POLICIES,
    LAST_POLICY,
    SiteMetrics,
    SiteRecord,
    keep_copy,
    write_site,
)

log = logging.getLogger("fedrac")

NAME_IT = "Give --out FILE, to say where this site's policy should go."


class Output:
    """A file that the user named is always replaced. The default one must be fedrac's own."""

    def __init__(self, named: Path | None, last: bool = False) -> None:
        """Check where the policy goes. With `last`, it ends as the last, not the best."""
        self.path = named or Path(POLICY_FILE)
        self.last = last
        self._is_named = named is not None
        self._expected: bytes | None = None  # what the default file held when it was last seen
        parent = self.path.parent
        if self.path.is_dir() or not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise BadInput(f"The policy cannot be saved at {self.path}. Give --out a file's name.")
        self._refuse_a_users_file()

    def check_beside(self, folder: Path) -> None:
        """Refuse a default file that is the policy of a run other than the site's own `folder`."""
        here = RunFolder(self.path.parent)
        is_a_runs = here.checkpoint.exists() and here.config.exists()
        if is_a_runs and not self._is_named and here.path.resolve() != folder.resolve():
            raise BadInput(f"{self.path} belongs to the run in this directory. {NAME_IT}")

    def open(self) -> None:
        """Take the file over as it is now."""
        self._refuse_a_users_file()
        self._expected = None if self._is_named else self._content()

    def write(self, policy: bytes, folder: Path) -> None:
        """Replace the file, or give way if something else has written the default one.

        Only its owner can read a new file. One that is replaced keeps its permissions.
        """
        if not self._is_named and self._content() not in (None, self._expected, policy):
            taken = self.path
            self.path = folder / (LAST_POLICY if self.last else POLICY_FILE)
            self._is_named = True
            log.warning(f"Something else writes {taken}, so this site's policy is {self.path}.")
        with replacing(self.path, private=True) as scratch:
            scratch.write_bytes(policy)
            if self.path.is_file():
                scratch.chmod(stat.S_IMODE(self.path.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        self._expected = policy

    def _content(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    def _refuse_a_users_file(self) -> None:
        if self._is_named or not os.path.lexists(self.path):
            return
        try:
            load_policy(self.path)
        except BadInput:
            raise BadInput(
                f"{self.path} is here already, and is no policy of fedrac's. {NAME_IT}"
            ) from None


class SiteStore:
    """Keeps a site's folder. Its policy is the latest, and once the run has ended the best."""

    def __init__(self, config: Config, spaces: Spaces, membership: SiteRecord, out: Output) -> None:
        self.config = config
        self.spaces = spaces
        self.out = out
        self.folder = RunFolder(Path(config.site.folder or ""))
        self._membership = membership
        self._context = spaces.told.read(context_of(config, config.population.context, {}))

    def open(self, joins: bool = False, may_be_anothers: bool = False) -> None:
        """Write the site's folder. It is called once the coordinator has admitted the site.

        Args:
            joins: Whether a command has just joined. If so, or if the folder is new, whatever is
                at --out is copied into the folder before it is replaced.
            may_be_anothers: Whether the run is known only by its certificate, which another
                run may have had too. If so, the folder's own policy is copied as well.
        """
        is_new = not self.folder.holds_a_run()
        self.out.open()
        write_site(self.folder.path, self.config, self._membership)
        if may_be_anothers:
            keep_copy(self.folder.policy, self.folder.path, unless_in=EARLIER_POLICIES)
        if joins or is_new:
            keep_copy(self.out.path, self.folder.path, unless_in="*.safetensors")
        self._metrics = SiteMetrics(self.folder.path)
        self._last = self._stored_state()
        self.has = (
            HAS_NONE  # or the rounds behind all the networks, once this coordinator sent them
        )

    def keep_policy_in(self, task: Task, imitation: Imitation | None = None) -> None:
        """Keep a task's networks before it runs, so that a site stopped in mid-rollout has them."""
        if not isinstance(task, Calibrate | Train | Evaluate) or task.exchange.number:
            return
        if task.lacks_weights:
            return
        rounds_before = self._last.round if self._last else None
        self._last = self._state_in(task, imitation)
        if task.weights.keys() >= self._last.weights.keys():
            self.has = str(self._last.round)
        if self._last.round != rounds_before:  # a run that had ended goes on
            self._forget_best()
        self._save_state(self._last, self.folder.checkpoint)
        if not self.folder.best_checkpoint.exists():
            policy = self._save_policy(policy_in(self.config, self._last), self.folder.policy)
            self.out.write(policy, self.folder.path)

    def record(self, task: Task, outcome: Outcome) -> None:
        """Add to the site's metrics, with all of the environment's tallies."""
        if not isinstance(task, Train | Evaluate) or not task.round:
            return
        if not isinstance(outcome, Failure) and LEGAL_ACTIONS in outcome.metrics:
            self.spaces = replace(self.spaces, masked=True)
        entries: records.Record = {"time": datetime.now(UTC).isoformat(timespec="seconds")}
        if isinstance(outcome, Failure):
            entries[f"{task.kind}_failure"] = outcome.cause
        elif not np.isfinite(list(outcome.metrics.values())).all():
            entries[f"{task.kind}_failure"] = "its metrics are not finite"
        elif isinstance(task, Evaluate):
            entries |= records.evaluation_record([outcome])
        elif task.exchange.last:
            entries |= {"steps": outcome.steps} if task.ends_round else {}
            entries |= records.training_record([outcome])
        else:
            return
        self._metrics.add(task.round, entries)

    def keep_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Store the site's own comparison with its controller, but over no file of the user's."""
        with suppress(BadInput):
            self.folder.read_evaluation()
            self.folder.write_evaluation(evaluation)

    def keep_final(
        self,
        policy: bytes,
        best: PolicyTask | None = None,
        imitation: Imitation | None = None,
        is_whole: bool = True,
    ) -> None:
        """Keep the policy with which the run has ended.

        Args:
            policy: This site's policy file, from the coordinator.
            best: The networks behind it, if the run has a best policy. If not, it is the last.
            imitation: How the run began from a controller, if it did.
            is_whole: False if the file lacks the site's private parts, which the networks have.
        """
        final = last = self._checked(policy)
        self.spaces = replace(self.spaces, masked=final.spaces.masked)
        if self._last:
            self._last = replace(self._last, spaces=self.spaces)
            self._save_state(self._last, self.folder.checkpoint)
        kept = self._last
        if best:
            last = policy_in(self.config, self._last) if self._last else final
            kept = self._state_in(best, imitation)
            self._save_state(kept, self.folder.best_checkpoint)
        else:
            self._forget_best()
        if kept and not is_whole:
            final = policy_in(self.config, kept)
            last = last if best else final
        last_file = self._save_policy(last, self.folder.path / LAST_POLICY)
        final_file = self._save_policy(final, self.folder.policy)
        config = self.config
        own = self._context, config.site.max_noise, config.population.wrappers, config.is_shielded
        if is_whole and not any(own):
            final_file = policy  # so that a checksum shows it to be the coordinator's
            write_atomic(self.folder.policy, policy, private=True)
        if best:
            write_atomic(self.folder.best_policy, final_file, private=True)
        self.out.write(last_file if self.out.last else final_file, self.folder.path)

    def _checked(self, sent: bytes) -> Policy:
        """Return the policy in the coordinator's file, if that is sound and fits this site."""
        with TemporaryDirectory() as scratch, suppress(BadInput, RecursionError):
            file = Path(scratch, POLICY_FILE)
            file.write_bytes(sent)
            if (policy := load_policy(file)).spaces == self.spaces:
                return policy
        raise RunFailed("The coordinator's final policy is damaged, or has other spaces.")

    def _state_in(self, task: PolicyTask, imitation: Imitation | None) -> State:
        """Return the networks with which this site acts. An evaluation brings only the actor."""
        if self._last:
            weights = self._last.weights
        else:
            learner = learner_for(self.config, self.spaces)
            weights = learner.initial_weights(generator(self.config.seed, "weights"))
        sent = capped(self.config, task).weights
        return State(
            self.spaces,
            {name: sent.get(name, kept) for name, kept in weights.items()},
            task.statistics,
            clients=1,
            round=max(0, task.round - (isinstance(task, Train))),
            activation=self.config.ppo.activation,
        ).as_imitation(imitation)

    def _stored_state(self) -> State | None:
        try:
            stored = self.folder.read_state(self.config)
        except BadInput:
            return None
        self.spaces = replace(self.spaces, masked=stored.spaces.masked)
        return stored

    def _forget_best(self) -> None:
        folder = self.folder
        for file in (folder.best_checkpoint, folder.best_policy, folder.path / LAST_POLICY):
            file.unlink(missing_ok=True)

    def _save_state(self, state: State, file: Path) -> None:
        save_checkpoint(state, file)
        file.chmod(OWNER_ONLY)

    def _save_policy(self, policy: Policy, file: Path) -> bytes:
        """Save a policy with this site's context and own settings, and return the file's bytes."""
        policy = as_deployed(self.config, with_capped_noise(self.config, policy))
        save_policy(with_context(policy, self._context), file)
        file.chmod(OWNER_ONLY)
        return file.read_bytes()
