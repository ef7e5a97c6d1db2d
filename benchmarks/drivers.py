"""Scripted drivers on a folder of maps: the yardsticks for a learned policy.

python benchmarks/drivers.py MAPS [--episodes N] [--no-safeguards]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from fedrac.envs.driving import Driving
from fedrac.envs.driving.env import CARS, STEP_SECONDS
from fedrac.envs.driving.maps import find_maps


def hold_target(observation: np.ndarray, car: str, rng: np.random.Generator) -> float:
    """Reach 10 m/s in one step, if the car can."""
    wanted = (10 - observation[0]) / STEP_SECONDS
    acceleration, braking = CARS[car]
    return wanted / (acceleration if wanted > 0 else braking)


DRIVERS = {
    "full brake": lambda observation, car, rng: -1.0,
    "random": lambda observation, car, rng: rng.uniform(-1, 1),
    "full throttle": lambda observation, car, rng: 1.0,
    "hold 10 m/s": hold_target,
}


def drive(env: Driving, driver: str, car: str, seed: int) -> tuple[float, int]:
    """One episode's return, and whether it ended in a collision."""
    rng = np.random.default_rng(seed)
    observation, info = env.reset(seed=seed)
    total = 0.0
    while "tally" not in info:
        action = np.clip([DRIVERS[driver](observation, car, rng)], -1, 1)
        observation, reward, _, _, info = env.step(action)
        total += reward
    return total, info["tally"]["collisions"]


def score(maps: list[Path], driver: str, car: str, episodes: int, safeguards: bool) -> np.ndarray:
    """The mean return and the share of episodes that end in a collision."""
    results = []
    for path in maps:
        with Driving(path, car, safeguards=safeguards) as env:
            results += [drive(env, driver, car, seed) for seed in range(episodes)]
    return np.mean(results, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path, nargs="?", help="left out: the fetched maps")
    parser.add_argument("--episodes", type=int, default=10, help="for each map and kind of car")
    parser.add_argument("--safeguards", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    maps = find_maps(args.maps)

    print("| Driver | Weak car | Strong car | Both | Collisions |\n" + "| --- " * 5 + "|")
    for driver in DRIVERS:
        weak, strong = (score(maps, driver, car, args.episodes, args.safeguards) for car in CARS)
        mean, collisions = (weak + strong) / 2
        print(f"| {driver} | {weak[0]:.0f} | {strong[0]:.0f} | {mean:.0f} | {collisions:.1%} |")
    episodes = len(DRIVERS) * len(CARS) * len(maps) * args.episodes
    print(f"\n{time.process_time() / episodes * 1000:.0f} ms of processor time an episode")


if __name__ == "__main__":
    main()
