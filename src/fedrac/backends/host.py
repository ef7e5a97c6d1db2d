"""Put a client together from the engine's tasks and those that the features add."""

from collections.abc import Sequence

from fedrac.checks.description import describe_client
from fedrac.checks.probes import probe
from fedrac.config import Config
from fedrac.core.errors import import_extra
from fedrac.evaluation.client import score
from fedrac.federation.client.diagnostics import diagnose
from fedrac.federation.client.host import Handler, Host
from fedrac.federation.client.update import calibrate, collect, local_update
from fedrac.federation.messages import Kind
from fedrac.imitation.client import demonstrate, imitate
from fedrac.population.clients import Params

HANDLERS: dict[Kind, Handler] = {
    "calibrate": calibrate,
    "collect": collect,
    "train": local_update,
    "diagnose": diagnose,
    "describe": describe_client,
    "probe": probe,
    "demonstrate": demonstrate,
    "imitate": imitate,
    "evaluate": score,
    "score": score,
}


def host_for(config: Config, clients: Sequence[Params]) -> Host:
    """Return a host for every kind of task. Under secure aggregation, it masks its reports."""
    if not config.privacy.secure_aggregation:
        return Host(config, clients, HANDLERS)
    masking = import_extra("fedrac.privacy.masking", "privacy")
    return Host(config, clients, HANDLERS, masking.Masking(config))
