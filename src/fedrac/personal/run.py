"""Fine-tune, choose, and write each client's policy. Every stage goes on from a kill.

Each policy is chosen on one set of episodes and measured on another, since the higher of two noisy
scores flatters its policy.
"""

import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fedrac.backends import OpenBackend
from fedrac.config import Config
from fedrac.core.arrays import stored_version
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.terminal import progress_display
from fedrac.evaluation.comparisons import FEWEST_ALIKE, Difference, Pair, doubts_about, paired
from fedrac.evaluation.references import plays_in
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.state import State
from fedrac.federation.tasks import Score
from fedrac.models.policy import with_context
from fedrac.models.policy_file import load_policy, save_policy
from fedrac.personal import tuning
from fedrac.personal.page import write_personal_report
from fedrac.population.clients import Params, client_name, held_out
from fedrac.population.context import context_of
from fedrac.report.pages import check_page
from fedrac.runs.loop import coordinator_for, run_rounds
from fedrac.runs.train import choose_backend
from fedrac.runs.trained import is_standalone, open_trained
from fedrac.store.checkpoint import load_checkpoint, save_checkpoint
from fedrac.store.client_states import with_client_states
from fedrac.store.folder import RunFolder, locked, policy_in
from fedrac.store.ownership import refuse_foreign_files_on_resume
from fedrac.store.personal import Choice, PersonalFolder, Personalisation, Summary
from fedrac.store.references import Played, Plays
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


def choose(
    send: Dispatcher, shared: State, tuned: State, clients: Sequence[int], held_out: Collection[int]
) -> list[Choice]:
    """Choose for each of `clients`. It takes its own policy only if that never fails, and wins."""
    old, new = (_play(send, state, clients, fresh=True) for state in (shared, tuned))
    winners = [client for client in new if _wins(send.config, new[client], old.get(client))]
    before = _play(send, shared, clients)
    won = _play(send, tuned, winners)
    choices = []
    for client in clients:
        params = send.clients[client]
        after = won if client in won else before
        choice = Choice(
            id=client,
            name=client_name(send.config.population, client, params),
            params=params,
            held_out=client in held_out,
            policy="own" if client in won else "shared",
        )
        if client in before and client in after:
            earlier = before[client].returns
            later = after[client].returns
            choice.episodes = {"before": list(earlier), "after": list(later)}
            choice.before = fmean(earlier)
            choice.after = fmean(later)
            choice.interval = _interval(_gain(later, earlier))
        choices.append(choice)
    return choices


def summary_of(choices: Sequence[Choice], same_episodes: bool) -> Summary | None:
    """Return the figures over all measured clients, or None if there are none."""
    if not (measured := [choice.episodes for choice in choices if choice.episodes]):
        return None
    before = np.array([episodes["before"] for episodes in measured])
    after = np.array([episodes["after"] for episodes in measured])
    return Summary(
        before=before.mean(),
        after=after.mean(),
        worst_before=before.mean(1).min(),
        worst_after=after.mean(1).min(),
        interval=_interval(paired(after, before, same_episodes)[0]),
        own=sum(choice.policy == "own" for choice in choices),
    )


def _play(send: Dispatcher, state: State, clients: Sequence[int], fresh: bool = False) -> Plays:
    tasks = plan_to_act(Score, state, clients, fresh=fresh)
    return plays_in(send(tasks)[0]) if tasks else {}


def _wins(config: Config, own: Played, shared: Played | None) -> bool:
    """Return whether a client's own policy wins beyond luck. `shared` is None if that one failed.

    Where a controller shows that episodes are meant to last, ending them early is no gain.
    """
    if shared is None:
        return True
    if config.population.controller:
        doubts = doubts_about(config, "controller", [Pair(own, shared)])
        if "early-endings" in doubts:
            return False
    return _gain(own.returns, shared.returns).verdict == "wins"


def _gain(new: Sequence[float], old: Sequence[float]) -> Difference:
    return paired(np.array([new]), np.array([old]), same_episodes=False)[0]


def _interval(gain: Difference) -> list[float] | None:
    mean, margin = gain
    return [mean - margin, mean + margin] if math.isfinite(margin) else None
