"""Compress a client's changes, with error feedback: what is lost is added to the next change."""

from dataclasses import replace

from fedrac.compression.codec import CheckedCodec
from fedrac.config import Config
from fedrac.core.arrays import prefixed, under
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.update import Forgotten, local_update
from fedrac.federation.outcomes import Report, sign_of_divergence
from fedrac.federation.tasks import Train

RESIDUAL = "residual"  # the prefix of its arrays in a client's state


def compressed_update(config: Config, environments: Environments, task: Train) -> Report:
    """Return the report of `local_update`, with its changes as the coordinator will read them."""
    if task.lacks_weights:
        raise Forgotten
    residuals = under(RESIDUAL, task.client_state)
    others = {n: x for n, x in task.client_state.items() if not n.startswith(f"{RESIDUAL}/")}
    report = local_update(config, environments, replace(task, client_state=others))
    if sign_of_divergence(report.changes, {}):  # sent as it is, for the coordinator to name
        return report
    codec = CheckedCodec(config)
    packed = {}
    changes = {}
    for network, change in report.changes.items():
        owed = change + residuals.get(network, 0)
        packed[network] = codec.encode(owed)
        changes[network] = codec.decode(packed[network], owed.size)
        residuals[network] = owed - changes[network]
    state = report.client_state | prefixed(RESIDUAL, residuals)
    return replace(report, changes=changes, packed=packed, client_state=state)
