"""Run any client's tasks in this process, and turn whatever goes wrong into a Failure."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from statistics import fmean

import numpy as np

from fedrac.config import Config
from fedrac.envs.episodes import evaluation_episodes
from fedrac.envs.population import Params
from fedrac.envs.rollout import BadStep
from fedrac.envs.simulator import Simulator, open_simulator
from fedrac.errors import BadInput
from fedrac.federation.client import joined, learn, lesson_from, moments_of, reward_scale
from fedrac.federation.diagnosis import is_due
from fedrac.federation.messages import Failure, Outcome, Report, Task
from fedrac.federation.model import policy_of
from fedrac.federation.probe import probe
from fedrac.mdp import MDP
from fedrac.plugins import users_traceback
from fedrac.policy import Policy
from fedrac.runtime import prepare_process
from fedrac.seeds import generator, reset_seed
from fedrac.steps import Episode, Rollout


class Host:
    """An outcome depends on its task alone, so any host can run any task, and run it again.

    Two things stay between tasks. A round's rollouts are held for its later tasks, and are
    collected again, to the same bits, if they are gone. With `keep_alive`, environments stay.
    """

    def __init__(self, config: Config, clients: Sequence[Params] | Mapping[int, Params]) -> None:
        prepare_process()
        self.config, self.clients = config, clients
        self._alive: dict[int, Simulator] = {}
        self._held: dict[tuple[int, int], Rollout] = {}
        self._mdp = lru_cache(maxsize=64)(self._solve)

    def __call__(self, task: Task) -> Outcome:
        try:
            return getattr(self, f"_{task.kind}")(task)
        except BadInput as error:
            return Failure(task.client, str(error), bad_input=True)
        except BadStep as error:
            return Failure(task.client, str(error))
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            return Failure(task.client, cause, users_traceback(error))

    def close(self) -> None:
        while self._alive:
            with suppress(Exception):
                self._alive.popitem()[1].close()

    def _describe(self, task: Task) -> Report:
        with closing(self._open(task)) as simulator:
            return Report(task.kind, task.round, task.client, spaces=simulator.spaces)

    def _calibrate(self, task: Task) -> Report:
        policy = self._policy(task, 0)
        with closing(self._open(task)) as simulator:
            steps = self._collect(simulator, policy, task).steps
        moments = moments_of(self.config, steps)
        return Report(task.kind, task.round, task.client, len(steps.rewards), statistics=moments)

    def _train(self, task: Task) -> Report:
        policy, whose = self._policy(task, task.round - 1), (task.client, *task.peers)
        rollout = joined([self._rollout(policy, replace(task, client=client)) for client in whose])
        with np.errstate(all="ignore"):  # the coordinator names a divergence
            weights, metrics = learn(
                self.config, lesson_from(self.config, task, policy, rollout), task
            )
        metrics |= _summary(rollout.episodes)
        moments = moments_of(self.config, rollout.steps) if "actor" in weights else None
        steps = len(rollout.steps.rewards)
        return Report(task.kind, task.round, task.client, steps, weights, moments, metrics)

    def _diagnose(self, task: Task) -> Report:
        policy = self._policy(task, task.round - 1)
        rollout = self._held.get((task.round, task.client))
        if rollout is None:  # not from a living environment, which would move on
            with closing(self._open(task)) as simulator:
                rollout = self._collect(simulator, policy, task)
        peers = [mdp for peer in task.peers if rollout.mdp and (mdp := self._mdp(peer))]
        metrics = probe(self.config, task, policy, rollout, peers, reward_scale(self.config, task))
        return Report(task.kind, task.round, task.client, metrics=metrics)

    def _evaluate(self, task: Task) -> Report:
        policy, max_steps = self._policy(task, task.round), self.config.evaluation.max_steps
        with closing(self._open(task)) as simulator:
            episodes = [
                simulator.play(policy, seed, max_steps, rng)
                for seed, rng in evaluation_episodes(self.config, task.client)
            ]
        return Report(task.kind, task.round, task.client, metrics=_summary(episodes))

    def _policy(self, task: Task, rounds_done: int) -> Policy:
        assert task.spaces and task.statistics
        return policy_of(
            self.config, task.spaces, task.weights["actor"], task.statistics, rounds_done
        )

    def _solve(self, client: int) -> MDP | None:
        with closing(open_simulator(self.config, client, self.clients[client])) as simulator:
            return getattr(simulator, "mdp", None)

    def _rollout(self, policy: Policy, task: Task) -> Rollout:
        key = task.round, task.client
        if key in self._held:
            return self._held[key]
        with self._training_simulator(task) as simulator:
            rollout = self._collect(simulator, policy, task)
        if self.config.federation.order == "two-stage" or is_due(self.config, task.round):
            self._held = {k: held for k, held in self._held.items() if k[0] == task.round}
            self._held[key] = rollout
        return rollout

    def _collect(self, simulator: Simulator, policy: Policy, task: Task) -> Rollout:
        ppo, whose = self.config.ppo, (task.round, task.client)
        rng = generator(self.config.seed, "action noise", *whose)
        noise = policy.noise(rng, ppo.steps, ppo.noise_correlation)
        rollout = simulator.collect(policy, noise, reset_seed(self.config.seed, "rollout", *whose))
        if not ppo.bootstrap_time_limits:
            rollout.steps.terminated[:-1] |= rollout.steps.truncated[:-1]
        return rollout

    @contextmanager
    def _training_simulator(self, task: Task) -> Iterator[Simulator]:
        simulator = self._alive.pop(task.client, None) or self._open(task)
        try:
            yield simulator
            if self.config.population.keep_alive:  # not after an error: that one starts afresh
                self._alive[task.client] = simulator
        finally:
            if task.client not in self._alive:
                simulator.close()

    def _open(self, task: Task) -> Simulator:
        simulator = open_simulator(self.config, task.client, self.clients[task.client])
        if task.spaces and simulator.spaces != task.spaces:
            simulator.close()
            difference = simulator.spaces.contrast(task.spaces)
            raise BadInput(f"Its spaces differ from the policy's: {difference}.")
        return simulator


def _summary(episodes: list[Episode]) -> dict[str, float]:
    summary = {"episodes": float(len(episodes))}
    if episodes:
        summary["return"] = fmean(episode.total for episode in episodes)
    for name in sorted({name for episode in episodes for name in episode.tally}):
        summary[f"tally/{name}"] = fmean(episode.tally.get(name, 0) for episode in episodes)
    return summary
