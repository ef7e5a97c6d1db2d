"""Print the differences between the trial's comparisons that docs/results.md quotes.

Each is taken seed by seed within one study, and has a plain 95% interval.
"""

from panels import both, panels_of, spelled

from fedrac.study.statistics import paired_difference


def gain(rows):
    actor_first, critic_first = both(rows, "final")
    return actor_first - critic_first


def correlation(rows):
    return sum(both(rows, "advantage_correlation")) / 2


def show(measure, panels, title, other, digits):
    gap = paired_difference(measure(panels[title]), measure(panels[other]))
    print(f"{measure.__name__}, {title[-1]} − {other[-1]}: {spelled(gap, digits)}")


cars = panels_of("trial-cars", [])
for population in "mountain-cars", "mountain-cars-high":
    show(gain, cars, (population,), ("mountain-cars-low",), 1)

depths = panels_of("trial-depth", ["ppo.critic_hidden"])
for measure, digits in (correlation, 3), (gain, 0):
    show(measure, depths, ("hoppers", "critic 4"), ("hoppers", "critic 2"), digits)
