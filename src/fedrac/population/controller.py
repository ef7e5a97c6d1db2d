"""The controller that the user already has: `population.controller`."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.plugins import UNNAMED, blaming, load_callable, name_of
from fedrac.population.arguments import environment_arguments
from fedrac.population.clients import Params
from fedrac.population.factory import visiting_home

Act = Callable[..., Any]  # from the environment's own observation to its action

CONTRACT = (
    "It is called with those of a client's arguments that it names, and returns act(observation)."
)


def controller_maker(config: Config, params: Params) -> Callable[[], Act]:
    """Return what makes a client's controller afresh, so that episodes share no state."""
    make = _load(config)
    title = _title(config)
    arguments = controllers_arguments(config, params)

    def made() -> Act:
        with blaming(title), visiting_home():
            controller = make(**deepcopy(arguments))
        if not callable(act := getattr(controller, "act", controller)):
            raise BadInput(f"{title} returned {controller!r:.60}. {CONTRACT}")
        return act

    return made


def controllers_arguments(config: Config, params: Params) -> Params:
    """Return those of a client's arguments that the controller takes."""
    given = environment_arguments(config, params)
    if (column := config.population.name_column) in params:
        given[column] = params[column]
    return _named_by(_load(config), given, _title(config))


def _title(config: Config) -> str:
    return f"The controller {name_of(config.population.controller)}"


def _load(config: Config) -> Callable[..., Any]:
    given = config.population.controller
    if given == UNNAMED:
        raise BadInput(
            "This run's population.controller was a Python object, which no file holds. In "
            "Python, pass it again: fedrac.resume(folder, controller=…), or "
            'fedrac.evaluate(folder, settings={"population.controller": …}).'
        )
    return given if callable(given) else load_callable(given, config.import_path)


def _named_by(make: Callable[..., Any], given: Params, title: str) -> Params:
    signature = inspect.signature(make)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    arguments = {name: x for name, x in given.items() if takes_all or name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise BadInput(
            f"{title} cannot be made: {error}. {CONTRACT} "
            f"The client's arguments are: {', '.join(given) or 'none'}."
        ) from None
    return arguments
