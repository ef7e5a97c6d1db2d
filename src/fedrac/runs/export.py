"""Which of a run's policies to deploy, and what to say about it."""

from collections.abc import Sequence
from pathlib import Path

from fedrac.config import Config
from fedrac.core.errors import BadInput, nearest
from fedrac.models.networks import Network
from fedrac.models.policy import Policy, with_context
from fedrac.models.policy_file import load_policy, policy_file_in
from fedrac.population.clients import Params, client_name
from fedrac.population.context import context_of
from fedrac.runs.resolve import reopen
from fedrac.runs.trained import UNUSED, refuse_choice_outside_a_run
from fedrac.sites.roster import is_served
from fedrac.store.best import Evaluation, chosen_checkpoint, read_best_evaluation
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import RunFolder, policy_in
from fedrac.store.personal import PersonalFolder


def policy_for(
    path: Path,
    client: str | int | None,
    best: bool = False,
    last: bool = False,
    network: type[Network] | None = None,
) -> Policy:
    """Return the policy to deploy from a run's folder, a personalisation or a policy file.

    Args:
        path: Where it is.
        client: A name or a number, for that client's own policy with its context built in.
        best: Insist on the best policy, which a run that has ended gives anyway.
        last: Take the last policy in place of the best.
        network: The class of the policy's own network, if it has one.
    """
    refuse_choice_outside_a_run(path, best, last)
    folder = RunFolder(path)
    personal = PersonalFolder(path)
    if personal.manifest.is_file():
        if client is None:
            raise BadInput(f"{path} has a policy for each client. Choose one with --client NAME.")
        return load_policy(personal.policy(find_client(personal.tuning, client)), network)
    checkpoint = chosen_checkpoint(folder, best, last)
    if client is None:
        file = policy_file_in(path, last) if path.is_dir() else path
        return load_policy(folder.best_policy if best else file, network)
    code = {"network.module": network} if network else {}
    config, clients = reopen(folder, UNUSED | code)
    number = client_number(config, clients, client)
    policy = policy_in(config, folder.read_state(config, checkpoint), number)
    if policy.needs and is_served(path):  # only the site knows its context
        return policy
    return with_context(policy, context_of(config, policy.needs, clients[number]))


def evaluation_of(path: Path, best: bool, last: bool) -> Evaluation | None:
    """Return the evaluation of the policy that `policy_for` gives, if its run made one."""
    folder = RunFolder(path)
    if not folder.evaluation.is_file():
        return None
    if (checkpoint := chosen_checkpoint(folder, best, last)) == folder.best_checkpoint:
        return read_best_evaluation(folder)
    latest = folder.read_evaluation()
    if latest and checkpoint.is_file() and latest["round"] == load_checkpoint(checkpoint).round:
        return latest
    return None


def find_client(folder: RunFolder, client: str | int) -> int:
    """Return the number of a run's client, given its name or its number."""
    return client_number(*reopen(folder, UNUSED), client)


def client_number(config: Config, clients: Sequence[Params], client: str | int) -> int:
    """Return a client's number. Text is a name where a client has it, and else a number."""
    names = [client_name(config.population, *each) for each in enumerate(clients)]
    if isinstance(client, str) and client in names:
        return names.index(client)
    try:
        number = int(client)
    except ValueError:
        hint = nearest(client, names)
        raise BadInput(f"There is no client {client!r:.80}. {hint:.300}") from None
    if not 0 <= number < len(clients):
        raise BadInput(f"There is no client {number}. They are numbered 0 to {len(clients) - 1}.")
    return number
