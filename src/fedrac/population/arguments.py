"""The arguments that a client's environment gets, and whether they fit its annotations."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.config.layers import with_part
from fedrac.population.annotations import adapter_for, broken_rule
from fedrac.population.clients import Params
from fedrac.population.columns import BOOLEANS
from fedrac.population.signature import Signature, signature_of

ROBOT_EDIT = re.compile(r"(geom|body)\.[^.]+\.(size|friction|mass)")


def environment_arguments(config: Config, params: Params) -> Params:
    """Return `population.kwargs` with a client's `params`, as a copy that may be changed.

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
            parent = (
                given[argument] if argument in given else deepcopy(signature.default_of(argument))
            )
            given[argument] = with_part(parent, argument, name, given.pop(name))
    return given


def _reaches_in(name: str, signature: Signature) -> bool:
    """Return whether a dotted name sets a part of an argument, and is no robot's edit."""
    argument = name.partition(".")[0]
    if argument in signature.names or argument in signature.defaults:
        return True
    return not (signature.is_robot or ROBOT_EDIT.fullmatch(name) or name in signature.words)


def check_arguments(config: Config, params: Params) -> None:
    """Raise BadInput for the first misfit in `population.kwargs` or in one client's `params`."""
    arguments = config.population.kwargs | params
    if not arguments or "argument-type" in config.population.allow:
        return
    signature = signature_of(config)
    for name, value in _leaves(arguments):
        if problem := _misfit(signature, name, value):
            raise refusal(
                "argument-type", f"The argument '{name}' cannot be {value!r:.80}: {problem}"
            )


def _leaves(table: Params, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each part of a table apart, since dotted names may give its other parts."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _misfit(signature: Signature, name: str, value: Any) -> str | None:
    """Return what is wrong with one value and its cure, or None if nothing is."""
    default = signature.default_of(name)
    adapter = adapter_for(signature.annotation_of(name))
    is_text = isinstance(value, str)
    if adapter is None:
        if isinstance(default, bool) and is_text and value.casefold() in BOOLEANS:
            return "that is text, which Python takes for true. Write true or false, with no quotes."
        return None
    if signature.declared(name) is Any:
        # Beside a text default, such as device="cpu", 0 may be meant. But 2.10 has lost a digit.
        is_lossy = isinstance(value, float)
        return "its default is text. Put the value in quotes." if is_lossy else None
    if value is None and default is None:  # as in `mass: float = None`
        return None
    # 3.0 will do for an int, but the environment would get the text "3" as it is.
    rule = broken_rule(adapter, value, strict=is_text)
    if rule is None:
        return None
    if signature.takes_text(name) and not is_text:
        return f"{rule}. Put the value in quotes."
    return f"{rule}. Change the value, or the environment's annotation."
