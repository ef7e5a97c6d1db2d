"""Fine-tune, choose, and write each client's policy. Every stage goes on from a kill."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.config import Config
from fedrac.core.arrays import stored_version
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.terminal import progress_display
from fedrac.evaluation.comparisons import FEWEST_ALIKE
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.state import State
from fedrac.models.policy import with_context
from fedrac.models.policy_file import load_policy, save_policy
from fedrac.personal import tuning
from fedrac.personal.choosing import choose, summary_of
from fedrac.personal.page import write_personal_report
from fedrac.population.clients import Params, held_out
from fedrac.population.context import context_of
from fedrac.report.pages import check_page
from fedrac.runs.loop import coordinator_for, run_rounds
from fedrac.runs.train import choose_backend
from fedrac.runs.trained import is_standalone, open_trained
from fedrac.store.checkpoint import load_checkpoint, save_checkpoint
from fedrac.store.client_states import with_client_states
from fedrac.store.folder import RunFolder, locked, policy_in
from fedrac.store.ownership import refuse_foreign_files_on_resume
from fedrac.store.personal import PersonalFolder, Personalisation
from fedrac.store.warnings import Warnings, collecting_warnings

log = logging.getLogger("fedrac")

CLIENTS_AT_ONCE = 64  # are scored, and then saved


def personalise(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    rounds: int = 20,
    episodes: int = tuning.EPISODES,
    best: bool = False,
    last: bool = False,
    seed: int | None = None,
    env: Any = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Give each client a policy of its own, where that is better than the shared one.

    Returns what `out`/personalisation.json holds: a "summary", and the "clients". After an
    interruption, or for more rounds, call it again.

    Args:
        source: A run's folder, a site's, or a policy file.
        out: The folder for clients/ID/policy.safetensors and report.html.
        rounds: How many rollouts each client learns from.
        episodes: How many choose a client's policy. As many others measure it.
        best: Insist on the run's best policy, which a run that has ended gives anyway.
        last: Begin at the run's last policy in place of its best.
        seed: In place of the run's.
        env: The environment, which a policy file needs, as does a run on one that no file can name.
        settings: Changes the population, the learner or the evaluation, by dotted names.
        workers: As for `train`, and so are `scheduler` and `progress`.
    """
    path = Path(source)
    folder = PersonalFolder(Path(out))
    named = {"seed": seed, "population.env": env}
    asked = {"evaluation.episodes": episodes} | dict(settings or {})
    asked |= {key: value for key, value in named.items() if value is not None}
    changes = {key: asked.pop(key) for key in list(asked) if key.startswith(tuning.CHANGEABLE)}
    trained, clients, state = open_trained(path, asked, best, folder.path, last)
    config = tuning.tuning_config(trained, clients, rounds, changes)
    if config.evaluation.episodes < FEWEST_ALIKE:
        raise BadInput(f"It takes {FEWEST_ALIKE} episodes or more to tell a gain from luck.")
    if scheduler and config.site.folder:
        raise BadInput("A site's environment is at the site, so it takes no scheduler.")
    if is_standalone(path) or trained.federation.start != "random":
        state = tuning.with_gentle_steps(trained, state)
    start = tuning.starting_state(config, state)
    private = config.is_confidential or RunFolder(path).is_private
    job = _Job(
        folder, config, clients, start, choose_backend(workers, scheduler), progress, private
    )
    with locked(folder.path), _resumable(folder), collecting_warnings() as warnings:
        record = job.begin(path)
        tuned = job.fine_tune(warnings)
        built_in = load_policy(path).context if is_standalone(path) else {}
        job.settle(record, tuned, held_out(trained.population))
        job.save_policies(record, tuned, built_in)
        warnings.save(folder.tuning)
        write_personal_report(folder)
    return record.model_dump()


@dataclass(frozen=True)
class _Job:
    folder: PersonalFolder
    config: Config
    clients: list[Params]
    start: State
    open_backend: OpenBackend
    progress: bool
    private: bool  # only the owner may read what it writes

    def begin(self, source: Path) -> Personalisation:
        """Check the folder, and return its record.

        The choices that were made so far stand, if the rounds and the episodes are the same.
        """
        folder = self.folder
        run = self.folder.tuning
        record = Personalisation(
            source=str(source),
            identity=tuning.identity_of(self.clients, self.start),
            rounds=self.config.federation.rounds,
            evaluation=self.config.evaluation.model_dump(),
        )
        stored = folder.read() if folder.manifest.exists() else None
        self._refuse_foreign_files()
        if stored and (done := self._stored_state().round):
            if stored.identity != record.identity:
                raise BadInput(
                    f"{folder.path} was begun from another policy, or for other clients. "
                    "Choose another folder."
                )
            if key := tuning.changed_setting(run.read_config(), self.config):
                raise BadInput(
                    f"{folder.path} was begun with another {key}. Choose another folder."
                )
            if done > record.rounds:
                raise BadInput(f"{folder.path} has done {done} rounds. rounds is the new total.")
            if (stored.rounds, stored.evaluation) == (record.rounds, record.evaluation):
                return stored
        elif stored:  # nothing was learned, so anything may still change
            run.checkpoint.unlink(missing_ok=True)
        elif folder.holds_other_results():
            raise BadInput(f"{folder.path} holds other results already. Choose another folder.")
        folder.chosen.unlink(missing_ok=True)
        folder.report.unlink(missing_ok=True)
        folder.write(record, self.private)
        return record

    def fine_tune(self, warnings: Warnings) -> State:
        config = self.config
        run = self.folder.tuning
        state = self._stored_state()
        with locked(run.path):
            run.write_config(config, self.private)
            run.write_clients(config, self.clients)
            if state.round == config.federation.rounds:
                return state
            with self.open_backend(config, self.clients) as backend:
                stateful = with_client_states(config, backend, run.path)
                coordinator = coordinator_for(config, self.clients, stateful)
                return run_rounds(coordinator, run, state, None, self.progress, warnings)

    def settle(self, record: Personalisation, tuned: State, apart: Collection[int]) -> None:
        """Choose and measure each client's policy, in new workers with no living environment."""
        config = self.config
        done = len(record.clients)
        total = len(self.clients)
        if record.summary:
            return
        with (
            self.open_backend(config, self.clients) as backend,
            progress_display("scored", done, total, self.progress) as show,
        ):
            send = Dispatcher(config, self.clients, backend)
            for first in range(done, total, CLIENTS_AT_ONCE):
                group = range(first, min(first + CLIENTS_AT_ONCE, total))
                record.clients += choose(send, self.start, tuned, group, apart)
                if group.stop < total:
                    self.folder.write(record, self.private)
                show(group.stop, "")
        if not (summary := summary_of(record.clients, config.evaluation.same_episodes)):
            raise RunFailed("No client could be evaluated. The log says why.")
        record.summary = summary

    def save_policies(self, record: Personalisation, tuned: State, built_in: Params) -> None:
        """Write every client's policy, so that a lost one comes back, and then the manifest."""
        chosen = tuning.with_own_policies(self.start, tuned, record.clients)
        for client in range(len(self.clients)):
            self._save(client, chosen, built_in)
        save_checkpoint(chosen, self.folder.chosen, self.private)
        self.folder.write(record, self.private)

    def _refuse_foreign_files(self) -> None:
        folder = self.folder
        refuse_foreign_files_on_resume(folder.tuning)
        check_page(folder.report)
        for file in (folder.chosen, *map(folder.policy, range(len(self.clients)))):
            if os.path.lexists(file) and not stored_version(file):
                raise BadInput(
                    f"fedrac did not write {file}, and would overwrite it. Move it away."
                )

    def _stored_state(self) -> State:
        run = self.folder.tuning
        return load_checkpoint(run.checkpoint) if run.checkpoint.exists() else self.start

    def _save(self, client: int, state: State, built_in: Params) -> None:
        policy = policy_in(self.config, state, client)
        policy = with_context(policy, context_of(self.config, policy.needs, self.clients[client]))
        (path := self.folder.policy(client)).parent.mkdir(parents=True, exist_ok=True)
        save_policy(replace(policy, context=policy.context or built_in), path, self.private)


@contextmanager
def _resumable(folder: PersonalFolder) -> Iterator[None]:
    cure = "Repeat the command to go on."
    try:
        yield
    except KeyboardInterrupt:
        log.warning(f"Interrupted. {cure}")
        raise
    except OSError as error:
        raise RunFailed(f"Writing {folder.path} failed: {error}. {cure}") from error
