"""A client's first task: check what it was given, and report its spaces."""

from contextlib import closing

from fedrac.checks.normalisers import refuse_known_normalisers
from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.federation.client.environments import Environments
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import Describe
from fedrac.population.arguments import check_arguments
from fedrac.population.controller import controller_maker

NO_CONTROLLER = (
    "This run starts from a controller (federation.start), and there is none. "
    "Name it as module:callable, with population.controller."
)


def describe_client(config: Config, environments: Environments, task: Describe) -> Report:
    """Report the environment's spaces, or raise BadInput if it or the controller is unusable."""
    check_arguments(config, environments.clients[task.client])
    if config.population.controller:  # so that one which cannot be made is refused at once
        controller_maker(config, environments.clients[task.client])()
    elif config.federation.start == "controller" and not config.start_from:
        raise BadInput(NO_CONTROLLER)
    with closing(environments.open(task)) as simulator:
        refuse_known_normalisers(config, getattr(simulator, "env", None))
        return task.answer(spaces=simulator.spaces)
