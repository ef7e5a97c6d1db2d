"""Refuse a rollout that this machine has no memory to learn from, before it is collected."""

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.runtime import spare_bytes
from fedrac.core.spaces import Spaces

BYTES_FOR_A_NUMBER = 28  # as measured: before and after each step, raw and scaled, and XLA's copies


def check_memory(config: Config, spaces: Spaces) -> None:
    """Raise BadInput if a round's rollouts would not fit in the memory that is free."""
    federation = config.federation
    steps = config.ppo.steps
    rollouts = (federation.clients_per_round or 1) if federation.mode == "pooled" else 1
    rollouts *= config.ppo.plays
    for_a_step = BYTES_FOR_A_NUMBER * rollouts * (spaces.input_size + spaces.actions.outputs)
    if steps * for_a_step > (spare := spare_bytes()):
        raise BadInput(
            f"Learning from {steps:,} steps of {spaces.observation_size:,} numbers takes about "
            f"{steps * for_a_step / 1e9:.2g} GB of memory, and a worker can have "
            f"{spare / 1e9:.2g} GB. Set ppo.steps to {spare // for_a_step:,} or fewer, "
            "or use smaller observations."
        )
