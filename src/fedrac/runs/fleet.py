"""Keep a run's settings in step with a fleet whose members change."""

from fedrac.config.tags import values_of, with_values
from fedrac.federation.server.coordinator import Coordinator
from fedrac.runs.resolve import resolve
from fedrac.store.folder import RunFolder


def call_roll(coordinator: Coordinator, folder: RunFolder) -> bool:
    """Tell `coordinator` who is away, and store any change of members. Whether there was one."""
    settings, coordinator.absent = coordinator.attendance.roll()
    if values_of(coordinator.config, settings) == settings:
        return False
    changed = with_values(coordinator.config, settings)
    config, clients = resolve(changed, [{}] * settings["population.clients"])
    folder.write_config(config)  # first: the other files follow from it after any kill
    folder.write_clients(config, clients)
    coordinator.regroup(config, clients)
    return True
