"""The [sac] table: how a client learns from its replay buffer."""

from functools import cache
from typing import Annotated

from pydantic import Field

from fedrac.config.base import Amount, Common, Count, Section, Shared
from fedrac.config.ppo import Hidden

# Left out, a round's steps grow with the buffer, so that the first ones are soon put to use.
FEWEST_STEPS = 50
MOST_STEPS = 250
GROWTH = 16  # a round adds at most this part of the steps so far

# All that SAC reads in [ppo], since any learner does.
GENERAL_SETTINGS = (
    *("normalise_observations", "observation_clip", "normalise_rewards"),
    *("bootstrap_time_limits", "activation", "fused"),
)


class SAC(Section):
    """[The soft actor-critic](sac.md), which `federation.learner = "sac"` turns on."""

    steps: Common[Shared[Count | None]] = None
    """A client's new steps in a round. Left out, they grow from 50 to 250."""
    updates: Shared[Annotated[int, Field(ge=2, le=100_000)]] = 400
    """The critic's gradient steps in a round. The actor takes half as many."""
    batch_size: Shared[Annotated[int, Field(ge=1, le=4096)]] = 64
    """Steps in a minibatch."""
    buffer: Shared[Annotated[int, Field(ge=1, le=10_000_000)]] = 100_000
    """How many of its latest steps a client keeps."""
    gamma: Shared[Annotated[float, Field(ge=0, lt=1)]] = 0.99
    """The discount. Rewards count for about 1 / (1 − γ) steps."""
    learning_rate: Shared[Amount] = 0.0015
    """The actor's."""
    critic_learning_rate: Shared[Amount] = 0.004
    """The critics'."""
    tau: Shared[Annotated[float, Field(gt=0, le=0.5)]] = 0.06
    """How far the target critics follow the critics, for each gradient step."""
    initial_std: Shared[Annotated[float, Field(ge=1e-6, le=1e6)]] = 0.6
    """The first deviation of an action's noise, in halves of its range."""
    target_entropy: Shared[Annotated[float, Field(ge=-20, le=20)]] = -0.5
    """The temperature holds the entropy at this, for each number of an action."""
    actor_hidden: Shared[Hidden] = Field(default=[64, 64])
    """The widths of up to 8 hidden layers."""
    critic_hidden: Shared[Hidden] = Field(default=[64, 64])
    """The same for each of the two critics."""

    def steps_in(self, round_number: int) -> int:
        """Return a client's new steps in a round, counted from 1."""
        growing = _growing_steps()
        return self.steps or growing[min(max(round_number, 1), len(growing)) - 1]


@cache
def _growing_steps() -> list[int]:
    """Return the steps of each round, up to the first that has the most."""
    steps = [FEWEST_STEPS]
    while steps[-1] < MOST_STEPS:
        steps.append(min(MOST_STEPS, max(FEWEST_STEPS, sum(steps) // GROWTH)))
    return steps
