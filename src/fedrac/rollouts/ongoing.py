"""Take a few steps at a time of episodes that are far longer.

An episode goes on from one rollout to the next in an environment that stays open. The client's
state notes its seeds and its actions. So after a kill, a simulation can play it again up to where
it was, and the run goes on to the same bits.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, takewhile

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.models.built_in import silenced
from fedrac.models.policy import Policy
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.trajectory import LONGEST_EPISODE, Rollout

EPISODE = "episode"  # the notes' place in a client's state


class Ongoing:
    """A simulator whose every episode has a seed, and which notes the one that is under way.

    Attributes:
        notes: The episode's "seed", its "actions" so far, the "last_observation", and for each
            rollout that it has been in, a row of "stretches": that one's seed and steps.
    """

    def __init__(self, simulator: GymSimulator) -> None:
        self.simulator = simulator
        self.env = simulator.env
        self.notes: Arrays = {}
        self._seed = 0
        self._reseed: Callable[[int], None] | None = simulator.reseed
        simulator.reseed = self._begin_episode
        simulator.seeds_every_reset = True

    def go_to(self, notes: Mapping[str, np.ndarray], policy: Policy) -> None:
        """Bring the environment to where `notes` leave it, or else to a new episode.

        Args:
            notes: As they were after the client's last rollout that counted.
            policy: Any that fits the environment.
        """
        if _are_the_same(notes, self.notes):
            return
        self.simulator.start_over()
        self.notes = {}
        if not notes or len(notes["actions"]) < notes["stretches"][:, 1].sum():
            return
        silent = replace(policy, network=silenced(policy.network))
        (_, steps), *later = notes["stretches"].tolist()
        if steps:
            self.collect(silent, notes["actions"][:steps], int(notes["seed"]))
        else:
            self.simulator.begin(int(notes["seed"]))
        for seed, count in later:
            self.collect(silent, notes["actions"][steps : steps + count], seed)
            steps += count
        is_there = np.array_equal(self.simulator.observation, notes["last_observation"])  # type: ignore[arg-type]
        self.notes = dict(notes) if is_there else {}
        if not is_there:  # its episodes do not repeat
            self.simulator.start_over()

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Take a step for each row of `noise`, from wherever the environment stands."""
        rollout = self.simulator.collect(policy, noise, seed)
        actions = rollout.steps.raw_actions
        age = self.simulator.age
        stretches = np.array([[seed, min(age, len(actions))]])
        actions = actions[len(actions) - stretches[0, 1] :]
        if self.notes and not rollout.episodes:
            actions = np.concatenate([self.notes["actions"], actions])[:LONGEST_EPISODE]
            stretches = np.concatenate([self.notes["stretches"], stretches])[-LONGEST_EPISODE - 1 :]
        self.notes = {
            "seed": np.array(self._seed),
            "actions": actions,
            "stretches": stretches,
            "last_observation": np.array(self.simulator.observation, np.float64),
        }
        return rollout

    def close(self) -> None:
        self.simulator.close()

    def _begin_episode(self, seed: int) -> None:
        self._seed = seed
        seed_global_generators(seed)
        if self._reseed:
            self._reseed(seed)


def to_an_episodes_end(
    simulator: GymSimulator, policy: Policy, steps: int, rng: np.random.Generator, seed: int
) -> Rollout:
    """Take `steps` steps and then finish the episode, so that none is left under way."""
    noise = policy.noise(rng, steps + LONGEST_EPISODE)
    further = takewhile(lambda _: simulator.age, noise[steps:])
    return simulator.collect(policy, chain(noise[:steps], further), seed)


def within_one_episode(simulator: GymSimulator, noise: np.ndarray) -> Iterator[np.ndarray]:
    """Return the rows of `noise`, for as long as the episode that they drive goes on."""
    return chain(noise[:1], takewhile(lambda _: simulator.age, noise[1:]))


def _are_the_same(one: Mapping[str, np.ndarray], other: Arrays) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[n], other[n]) for n in one)
