"""Which of a run's policies to deploy."""

from pathlib import Path

from fedrac.backends.sites.roster import is_served
from fedrac.core.errors import BadInput
from fedrac.models.policy import Policy
from fedrac.population.context import context_values
from fedrac.runs.reopen import reopen
from fedrac.store.folder import RunFolder, policy_in


def policy_for(path: Path, client: int) -> Policy:
    """The policy that `client` runs in the run at `path`, with its context built in."""
    folder = RunFolder(path)
    config, clients = reopen(folder, {})
    if not 0 <= client < len(clients):
        raise BadInput(f"There is no client {client}. They are numbered 0 to {len(clients) - 1}.")
    policy = policy_in(config, folder.read_state(config), client)
    if policy.needs and is_served(path):
        raise BadInput(f"Only a site knows its context. Give it: --context {policy.needs[0]}=VALUE")
    return policy.given(**context_values(policy.needs, config.population.kwargs | clients[client]))
