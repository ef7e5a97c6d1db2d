"""Which of a run's policies to deploy."""

from pathlib import Path

from fedrac.backends.sites.roster import is_served
from fedrac.core.errors import BadInput
from fedrac.models.policy import Policy, load_policy
from fedrac.population.context import context_of
from fedrac.runs.reopen import reopen
from fedrac.store.best import read_best_state, require_best
from fedrac.store.folder import RunFolder, policy_in
from fedrac.store.personal import PersonalFolder


def policy_for(path: Path, client: int | None, best: bool = False) -> Policy:
    """The last or the best policy of the run at `path`. A `client`'s has its context built in."""
    folder = RunFolder(path)
    if (personal := PersonalFolder(path)).manifest.is_file():
        if best:
            raise BadInput(f"--best chooses among a run's evaluations, and {path} is no run.")
        if client is None:
            raise BadInput(f"{path} has a policy for each client. Choose one with --client ID.")
        return load_policy(personal.policy(client))
    if best:
        require_best(folder)
    if client is None:
        return load_policy(folder.best_policy if best else path)
    config, clients = reopen(folder, {})
    if not 0 <= client < len(clients):
        raise BadInput(f"There is no client {client}. They are numbered 0 to {len(clients) - 1}.")
    state = read_best_state(folder, config) if best else folder.read_state(config)
    policy = policy_in(config, state, client)
    if policy.needs and is_served(path):
        raise BadInput(
            "Only a site knows its context. "
            f"Leave --client out, and give it: --context {policy.needs[0]}=VALUE"
        )
    return policy.given(**context_of(config, policy.needs, clients[client]))
