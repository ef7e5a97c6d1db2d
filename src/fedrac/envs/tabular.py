"""Small problems that can be solved exactly, with a dial for how much their clients differ.

`variant`, from 0 to 1, says which client this is. At `heterogeneity` 0, all variants are alike.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator
from fedrac.mdp import MDP

MAX_STATES = 400
MAX_ACTIONS = 50
MAX_GRID = 20
MOVES = np.array([(0, 1), (-1, 0), (0, -1), (1, 0)])  # east, north, west, south: (row, column)
CELL_PIXELS = 48
COLOURS = {"floor": (240, 240, 235), "pit": (200, 80, 60), "goal": (70, 160, 100)}


class TabularEnv(gym.Env):
    """An MDP as an environment. It never ends; training restarts it at the rate 1 − γ."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.observation_space = gym.spaces.Discrete(mdp.rewards.shape[0])
        self.action_space = gym.spaces.Discrete(mdp.rewards.shape[1])
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.state = self._draw(self.mdp.start)
        return self.state, {}

    def step(self, action: Any) -> Any:
        reward = float(self.mdp.rewards[self.state, action])
        self.state = self._draw(self.mdp.transitions[self.state, action])
        return self.state, reward, False, False, {}

    def _draw(self, chances: np.ndarray) -> int:
        cumulative = chances.cumsum()
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], "right"))


class RandomMDP(TabularEnv):
    """Rewards are shared. Transitions are a blend of the `problem`'s and the variant's own."""

    def __init__(
        self,
        variant: float = 0.0,
        heterogeneity: float = 0.5,
        states: int = 12,
        actions: int = 4,
        problem: int = 0,
    ) -> None:
        _check(variant=(variant, 0.0, 1), heterogeneity=(heterogeneity, 0.0, 1))
        _check(states=(states, 2, MAX_STATES), actions=(actions, 2, MAX_ACTIONS))
        _check(problem=(problem, 0, 2**32))
        shared = generator(problem, "shared MDP")
        own = generator(problem, "own MDP", client=int(variant * 2**31))
        # A small concentration gives each action a few likely outcomes, so that actions matter.
        ours, mine = (
            rng.dirichlet([2 / states] * states, (states, actions)) for rng in (shared, own)
        )
        transitions = (1 - heterogeneity) * ours + heterogeneity * mine
        super().__init__(
            MDP(transitions, shared.random((states, actions)), np.full(states, 1 / states))
        )


class WindyGrid(TabularEnv):
    """Cross from the bottom left to the top right for 1, past pits on the diagonal that cost 0.5.

    Both send the walker back to the start. With probability `heterogeneity` / 2, the wind takes
    the step instead, towards `variant` of a turn anticlockwise from east.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        variant: float = 0.0,
        heterogeneity: float = 0.5,
        size: int = 5,
        render_mode: str | None = None,
    ) -> None:
        _check(variant=(variant, 0.0, 1), heterogeneity=(heterogeneity, 0.0, 1))
        _check(size=(size, 3, MAX_GRID))
        self.render_mode = render_mode
        self.size = size
        self.pay = np.zeros((size, size))
        self.pay[0, -1] = 1
        self.pay[size - 1 - np.arange(2, size - 1, 2), np.arange(2, size - 1, 2)] = -0.5
        self.wind = np.array([-np.sin(2 * np.pi * variant), np.cos(2 * np.pi * variant)])
        self.strength = heterogeneity / 2

        cells = np.eye(size**2)
        reached = (np.argwhere(np.ones((size, size)))[:, None] + MOVES).clip(0, size - 1)
        walked = cells[reached @ (size, 1)]
        blown = (MOVES @ self.wind).clip(0) ** 2 @ walked  # cos² and sin² of two moves sum to 1
        transitions = (1 - self.strength) * walked + self.strength * blown[:, None]
        start = cells[size * (size - 1)]
        transitions[self.pay.ravel() != 0] = start
        super().__init__(MDP(transitions, np.tile(self.pay.reshape(-1, 1), len(MOVES)), start))

    def render(self) -> Any:
        """Return the grid as an RGB array. The walker is a dot, and its line shows the wind."""
        kinds = np.array([COLOURS["pit"], COLOURS["floor"], COLOURS["goal"]], np.uint8)
        picture = (
            kinds[np.sign(self.pay).astype(int) + 1].repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
        )
        picture[::CELL_PIXELS] = picture[:, ::CELL_PIXELS] = 190
        centre = (np.array(divmod(self.state, self.size)) + 0.5) * CELL_PIXELS
        offsets = np.moveaxis(np.indices(picture.shape[:2]), 0, -1) - centre
        along = (offsets @ self.wind).clip(0, 2 * self.strength * CELL_PIXELS)
        picture[np.linalg.norm(offsets - along[..., None] * self.wind, axis=-1) < 2] = 60
        picture[np.linalg.norm(offsets, axis=-1) < CELL_PIXELS / 5] = (40, 90, 170)
        return picture


def _check(**arguments: tuple[Any, float, float]) -> None:
    """Refuse an argument outside its (value, least, most). An integer least asks for one."""
    for name, (value, least, most) in arguments.items():
        if not (isinstance(value, int | type(least)) and least <= value <= most):
            raise BadInput(f"{name} is {value!r}, but it should be from {least} to {most}.")
