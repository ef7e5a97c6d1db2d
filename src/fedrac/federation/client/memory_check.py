"""Refuse a rollout that would not fit in a worker's memory, before it is collected."""

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.runtime import spare_bytes
from fedrac.core.spaces import Spaces
from fedrac.models.convolution import encoded_size

BYTES_FOR_A_NUMBER = 28  # as measured: before and after each step, raw and scaled, and XLA's copies
BYTES_FOR_A_PIXEL = 4  # at most


def check_memory(config: Config, spaces: Spaces) -> None:
    """Raise BadInput if a round's rollouts would not fit in the memory that is free."""
    federation = config.federation
    steps = config.steps_in(config.federation.rounds)
    rollouts = (federation.clients_per_round or 1) if federation.mode == "pooled" else 1
    rollouts *= federation.local_rollouts * config.ppo.plays
    numbers = spaces.input_size + spaces.actions.outputs
    units = config.network.memory + encoded_size(spaces.images)
    for_a_step = BYTES_FOR_A_NUMBER * (numbers + units) + BYTES_FOR_A_PIXEL * spaces.pixels
    for_a_step *= rollouts
    if steps * for_a_step > (spare := spare_bytes()):
        raise BadInput(
            f"Learning from {steps:,} steps of {spaces.observation_size + spaces.pixels:,} numbers "
            f"takes about {steps * for_a_step / 1e9:.2g} GB of memory, and a worker can have "
            f"{spare / 1e9:.2g} GB. Set ppo.steps to {spare // for_a_step:,} or fewer, "
            "or use smaller observations."
        )
