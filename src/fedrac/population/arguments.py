"""The arguments that a client's environment is called with."""

import re
from copy import deepcopy

from fedrac.config import Config
from fedrac.config.parts import with_part
from fedrac.population.params import Params
from fedrac.population.signature import Signature, signature_of

ROBOT_EDIT = re.compile(r"(geom|body)\.[^.]+\.(size|friction|mass)")


def environment_arguments(config: Config, params: Params) -> Params:
    """`population.kwargs` and a client's `params`, as a copy that the environment may write to.

    A dotted name sets one part of a nested argument. Its other parts come from `kwargs`, or else
    from what the environment would have used.
    """
    given = deepcopy(config.population.kwargs | params)
    column = config.population.name_column
    if column and not signature_of(config).asks_for(column):
        given.pop(column, None)
    dotted = sorted((name for name in given if "." in name), key=lambda name: name.count("."))
    if not dotted:
        return given
    signature = signature_of(config)
    for name in dotted:
        if (argument := name.partition(".")[0]) in given or _reaches_in(name, signature):
            whole = (
                given[argument] if argument in given else deepcopy(signature.default_of(argument))
            )
            given[argument] = with_part(whole, argument, name, given.pop(name))
    return given


def _reaches_in(name: str, signature: Signature) -> bool:
    """False for an edit to a robot's model, and for a keyword that really has a dot."""
    argument = name.partition(".")[0]
    if argument in signature.names or argument in signature.defaults:
        return True
    return not (signature.is_robot or ROBOT_EDIT.fullmatch(name) or name in signature.words)
