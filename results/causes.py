"""Print what docs/results.md quotes beside the trial's tables. No interval here is corrected."""

import numpy as np
from panels import both, panels_of, spelled
from scipy.stats import permutation_test

from fedrac.study.statistics import paired_difference


def actor_first(rows):
    return both(rows, "final")[0]


def critic_first(rows):
    return both(rows, "final")[1]


def gain(rows):
    return np.subtract(*both(rows, "final"))


def correlation(rows):
    return sum(both(rows, "advantage_correlation")) / 2


def show(measure, panels, title, other, digits):
    gap = paired_difference(measure(panels[title]), measure(panels[other]))
    print(f"{measure.__name__}, {title[-1]} − {other[-1]}: {spelled(gap, digits)}")


def show_sign_flips(panels):
    """A check on t, which assumes normal differences. The cars' are skewed."""
    for title, rows in panels.items():
        test = permutation_test([gain(rows)], np.mean, permutation_type="samples", rng=0)
        print(f"{', '.join(title)}: p = {test.pvalue:.4f}, median {np.median(gain(rows)):+.1f}")


cars = panels_of("trial-cars", [])
strategies = panels_of("trial-strategies", ["federation.strategy"])
show_sign_flips(cars | strategies)
for population in "mountain-cars", "mountain-cars-high":
    show(actor_first, strategies, (population, "scaffold"), (population, "fedprox"), 1)
    show(gain, cars, (population,), ("mountain-cars-low",), 1)

depths = panels_of("trial-depth", ["ppo.critic_hidden"])
for measure, digits in (correlation, 3), (gain, 0), (actor_first, 0), (critic_first, 0):
    show(measure, depths, ("hoppers", "critic 4"), ("hoppers", "critic 2"), digits)

for title, rows in panels_of("second-trial-robots", ["name"]).items():
    ahead = np.count_nonzero(gain(rows) > 0)
    over_the_run = spelled(paired_difference(*both(rows, "area")), 0)
    print(f"{', '.join(title)}: ahead on {ahead} seeds, and over the run by {over_the_run}")
