"""Put a client together from the engine's tasks and those that the features add."""

from collections.abc import Sequence

from fedrac.checks.client import describe_client, probe
from fedrac.compression.uplink import compressed_update
from fedrac.config import Config
from fedrac.core.errors import import_extra
from fedrac.evaluation.client import score
from fedrac.federation.client.diagnostics import diagnose
from fedrac.federation.client.host import Handler, Host
from fedrac.federation.client.update import calibrate, collect, local_update
from fedrac.federation.start_tasks import Demonstrate, Imitate, ReadLog, Trial
from fedrac.federation.tasks import (
    Calibrate,
    Collect,
    Describe,
    Diagnose,
    Evaluate,
    Probe,
    Score,
    Task,
    Train,
)
from fedrac.imitation.client import demonstrate, describe_log, imitate
from fedrac.imitation.trials import run_trial
from fedrac.population.clients import Params

HANDLERS: dict[type[Task], Handler] = {
    Calibrate: calibrate,
    Collect: collect,
    Train: local_update,
    Diagnose: diagnose,
    Describe: describe_client,
    Probe: probe,
    Demonstrate: demonstrate,
    ReadLog: describe_log,
    Trial: run_trial,
    Imitate: imitate,
    Evaluate: score,
    Score: score,
}


def host_for(config: Config, clients: Sequence[Params]) -> Host:
    """Return a host for every kind of task. It compresses or masks reports, if the run does."""
    if config.federation.compresses:
        return Host(config, clients, HANDLERS | {Train: compressed_update})
    if not config.privacy.secure_aggregation:
        return Host(config, clients, HANDLERS)
    masking = import_extra("fedrac.privacy.masking", "privacy")
    return Host(config, clients, HANDLERS, masking.Masking(config))
