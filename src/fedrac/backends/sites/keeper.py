"""What a site keeps for itself as it works: the latest policy, and its own metrics."""

import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from fedrac.backends.sites.protocol import HAS_NONE
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.files import replacing, write_whole
from fedrac.core.seeds import generator
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import Failure, Outcome, Task
from fedrac.federation.server import records
from fedrac.federation.state import State
from fedrac.learners.models import model_for
from fedrac.models.policy import load_policy, save_policy
from fedrac.rollouts.steps import LEGAL_ACTIONS
from fedrac.store.folder import RunFolder
from fedrac.store.site import Membership, SiteMetrics, write_site

EARLIER_POLICY = "earlier-policy.safetensors"


class Keeper:
    def __init__(self, config: Config, spaces: Spaces, membership: Membership, out: Path) -> None:
        self.config, self.spaces, self.out = config, spaces, out
        self.folder = RunFolder(Path(config.site.folder or ""))
        self._membership = membership

    def open(self) -> None:
        """Once the site has joined, so that a command which is refused changes nothing."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        if self.out.is_file() and not self.folder.holds_a_run():  # it is about to be replaced
            shutil.copyfile(self.out, self.folder.path / EARLIER_POLICY)
        write_site(self.folder.path, self.config, self._membership)
        self._metrics = SiteMetrics(self.folder.path)
        self._weights, self._beta = self._stored_weights(), self.config.ppo.initial_beta
        self.has = HAS_NONE  # or the rounds behind both networks, once this coordinator sent them

    def keep_policy_in(self, task: Task) -> None:
        """Before the task is run, so that a site which is stopped in mid-rollout has it."""
        if task.kind not in ("calibrate", "train", "evaluate") or task.turn.number:
            return
        assert task.statistics
        self._weights |= {name: task.weights[name] for name in self._weights & task.weights.keys()}
        self._beta = task.beta if task.kind == "train" else self._beta
        state = State(
            self.spaces,
            self._weights,
            task.statistics,
            np.array([self._beta]),
            round=max(0, task.round - (task.kind == "train")),
            activation=self.config.ppo.activation,
        )
        self.folder.write_state(self.config, state)
        write_whole(self.out, self.folder.policy.read_bytes())
        self.has = str(state.round) if "critic" in task.weights else self.has

    def record(self, task: Task, outcome: Outcome) -> None:
        """With the environment's own tallies, which are never sent."""
        if task.kind not in ("train", "evaluate") or not task.round:
            return
        if not isinstance(outcome, Failure) and LEGAL_ACTIONS in outcome.metrics:
            self.spaces = replace(self.spaces, masked=True)
        entries: records.Record = {"time": datetime.now(UTC).isoformat(timespec="seconds")}
        if isinstance(outcome, Failure):
            entries[f"{task.kind}_failure"] = outcome.cause
        elif not np.isfinite(list(outcome.metrics.values())).all():
            entries[f"{task.kind}_failure"] = "its metrics are not finite"
        elif task.kind == "evaluate":
            entries |= records.evaluation_record([outcome])
        elif task.turn.last:
            entries |= {"steps": outcome.steps} if task.last else {}
            entries |= records.training_record([outcome])
        else:
            return
        self._metrics.add(task.round, entries)

    def keep_final(self, policy: bytes) -> None:
        with replacing(self.out) as scratch:
            scratch.write_bytes(policy)
            try:
                fits = (final := load_policy(scratch)).spaces == self.spaces
            except (BadInput, RecursionError):
                fits = False
            if not fits:
                raise RunFailed("The coordinator's final policy is damaged, or has other spaces.")
            if final.wrappers != self.config.population.wrappers:  # only this site knows its own
                save_policy(replace(final, wrappers=self.config.population.wrappers), scratch)

    def _stored_weights(self) -> dict[str, np.ndarray]:
        """An evaluation brings no critic, so the last one is kept. So is the news of masks."""
        try:
            stored = self.folder.read_state(self.config)
        except BadInput:
            return model_for(self.config, self.spaces).initial(
                generator(self.config.seed, "weights")
            )
        self.spaces = replace(self.spaces, masked=stored.spaces.masked)
        return stored.weights
