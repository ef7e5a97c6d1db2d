"""`fedrac.load_policy`, which needs only NumPy and safetensors unless it is given a client."""

import os
from pathlib import Path

from fedrac.core.errors import BadInput
from fedrac.models import policy_file
from fedrac.models.networks import Network
from fedrac.models.policy import Policy


def load_policy(
    path: str | os.PathLike[str],
    *,
    client: str | int | None = None,
    last: bool = False,
    network: type[Network] | None = None,
) -> Policy:
    """Load a trained policy. Its file holds numbers and JSON, and nothing in it is run.

    Args:
        path: A policy file, or the folder of a run, a site or a personalisation. A run that has
            ended gives its best policy.
        client: A client's name or number. The result is then the policy that was scored for that
            client, with its context built in.
        last: Load the last round's policy in place of the best.
        network: The class that `network.module` named, for a policy with a network of its own.
    """
    path = Path(path)
    if path.is_file() and (last or client is not None):
        raise BadInput(f"{path} is one policy. For a client's or the last, give a run's folder.")
    if client is not None:
        from fedrac.runs.trained import policy_for

        return policy_for(path, client, last=last, network=network)
    file = policy_file.policy_file_in(path, last) if path.is_dir() else path
    return policy_file.load_policy(file, network)
