"""Find the whole steps among a log's rows: an observation, an action, and the next observation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedrac.core.plugins import blaming, name_of
from fedrac.core.spaces.actions import BoxActions, ChoiceActions
from fedrac.logs.rows import BadLog, Rows
from fedrac.rollouts.trajectory import Rollout, Trajectory

FEWEST_STEPS = 20
FEWEST_WHOLE = 0.25  # of the rows must make a step, or the settings do not describe the file
MOST_OUTSIDE = 0.01  # of the actions may be out of bounds, or they are in other units
ROUNDING = 0.01  # of an action's range, by which it may pass a bound and is then clipped
STRETCH = 1000  # consecutive steps, of a log that has too many
LARGEST = 1e30  # a historian's code for an error, and too large for a float32's square


def steps_in(
    rows: Rows,
    order: np.ndarray,
    follows: np.ndarray,
    actions: BoxActions | ChoiceActions,
    most: int,
    reward: Callable[..., float] | None,
) -> Rollout:
    """Return a log's steps, with a warning for each kind of row that is left out.

    Args:
        rows: The log's.
        order: Their places, in the order of time.
        follows: Whether the next row in that order follows each.
        actions: The environment's.
        most: How many steps to keep.
        reward: Works out a step's reward, if no column has it.
    """
    names = rows.names
    for cells in rows.cells.values():
        cells[abs(cells) > LARGEST] = np.nan
    sees = rows.have_all(names.observation)[order]
    is_complete = rows.have_all(names.numeric_columns)[order]
    is_outside = _are_outside(rows, actions)[order] & is_complete
    is_terminal = np.zeros_like(sees)
    if names.terminated:
        is_terminal = rows.cells[names.terminated][order] > 0
    has_next = follows & np.roll(sees, -1)
    is_whole = is_complete & ~is_outside & (has_next | is_terminal)
    # An episode's last row needs no action. A row without a time has no place in `order`.
    is_lacking = np.ones(len(rows.numbers), bool) if rows.times is None else np.isnan(rows.times)
    is_lacking[order] = ~sees | (follows & ~is_complete)
    if rows.episodes is not None:
        is_lacking |= np.isnan(rows.episodes)
    warnings = _lacking_in_words(rows, is_lacking) + _outside_in_words(rows, order[is_outside])
    if is_whole.sum() < max(FEWEST_STEPS, FEWEST_WHOLE * len(order)):
        raise BadLog(_too_few(int(is_whole.sum()), len(rows.numbers), warnings))

    kept = _spread(np.flatnonzero(is_whole), most)
    # After a terminal step, a row with an action belongs to the next episode.
    goes_on = has_next & ~(is_terminal & np.roll(is_complete, -1))
    before = rows.matrix(names.observation, order[kept])
    after = rows.matrix(names.observation, order[kept + goes_on[kept]])
    taken = rows.matrix(names.action, order[kept])
    if isinstance(actions, BoxActions):
        taken = taken.clip(actions.low, actions.high)
    else:
        taken = taken.astype(np.int64)
    if reward:
        in_own_form = taken.astype(actions.dtype).reshape(len(kept), *actions.shape)
        rewards = _worked_out(reward, before, in_own_form, after, rows.numbers[order[kept]])
    elif names.reward_column:
        rewards = rows.cells[names.reward_column][order[kept]]
    else:
        rewards = np.zeros(len(kept))
    terminated = is_terminal[kept]
    truncated = np.append(np.diff(kept) > 1, True) & ~terminated
    steps = Trajectory(before, actions.encode(taken), rewards, after, terminated, truncated)
    return Rollout(steps, [], warnings=warnings)


def as_uncorrected_steps(log: Rollout, actions: BoxActions) -> Rollout:
    """Return a log as a correcting policy would have made it, had it added nothing.

    The logged action becomes a reading. After a stretch's last step it is taken to stay the same.
    """
    steps = log.steps
    logged = actions.decode(steps.raw_actions).reshape(len(steps.rewards), -1)
    following = np.roll(logged, -1, axis=0)
    following[steps.ends] = logged[steps.ends]
    seen = steps._replace(
        observations=np.hstack([steps.observations, logged]),
        next_observations=np.hstack([steps.next_observations, following]),
    )
    return log._replace(steps=seen, taken=np.zeros_like(steps.raw_actions))


def _are_outside(rows: Rows, actions: BoxActions | ChoiceActions) -> np.ndarray:
    """Return whether each row's action is outside the environment's space."""
    outside = np.zeros(len(rows.numbers), bool)
    for part, name in enumerate(rows.names.action):
        cells = rows.cells[name]
        if isinstance(actions, BoxActions):
            slack = 2 * ROUNDING * actions.scale[part]
            outside |= (cells < actions.low[part] - slack) | (cells > actions.high[part] + slack)
        else:
            outside |= ~np.isin(cells, actions.starts[part] + np.arange(actions.choices[part]))
    return outside


def _lacking_in_words(rows: Rows, is_lacking: np.ndarray) -> tuple[str, ...]:
    if not is_lacking.any():
        return ()
    first = rows.first_empty_cell(int(is_lacking.argmax()))
    return (f"{first}. {_left_out(int(is_lacking.sum()))}",)


def _outside_in_words(rows: Rows, outside: np.ndarray) -> tuple[str, ...]:
    """Return a warning about a few actions that are out of bounds, or raise BadLog for many."""
    if not outside.size:
        return ()
    row = outside.min()
    action = ", ".join(f"{name:.80} = {rows.cells[name][row]:g}" for name in rows.names.action[:8])
    problem = f"row {rows.numbers[row]} has an action outside the environment's space: {action}."
    if len(outside) > max(1, MOST_OUTSIDE * len(rows.numbers)):
        raise BadLog(
            f"{problem} So have {len(outside) - 1:,} more. Give the actions in the environment's "
            "units, and in its order."
        )
    return (f"{problem} {_left_out(len(outside))}",)


def _left_out(count: int) -> str:
    return f"It and {count - 1:,} more like it are left out." if count > 1 else "It is left out."


def _too_few(whole: int, rows: int, warnings: tuple[str, ...]) -> str:
    cause = warnings[0].rpartition(". ")[0] if warnings else ""
    return (
        f"its {rows:,} rows make only {whole:,} steps{f', as {cause}' if cause else ''}. It takes "
        f"{FEWEST_STEPS}, and one for every four rows. A step needs a number in each column, and a "
        "next row in the same episode at the usual interval."
    )


def _spread(places: np.ndarray, most: int) -> np.ndarray:
    """Return up to `most` of the `places`, in stretches that are spread evenly over them."""
    if len(places) <= most:
        return places
    length = min(STRETCH, most // 10)
    firsts = np.linspace(0, len(places) - length, most // length).astype(int)
    return places[(firsts[:, None] + np.arange(length)).ravel()]


def _worked_out(
    reward: Callable[..., float], before: Any, actions: Any, after: Any, numbers: np.ndarray
) -> np.ndarray:
    with blaming(f"logs.reward, {name_of(reward)},"):
        steps = zip(before.copy(), actions, after.copy(), strict=True)
        rewards = np.array([np.asarray(reward(*step), np.float64).item() for step in steps])
    if not (is_finite := abs(rewards) < LARGEST).all():
        raise BadLog(f"logs.reward gives no finite number for row {numbers[is_finite.argmin()]}.")
    return rewards
