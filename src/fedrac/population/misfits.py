"""Refuse an argument's value that does not fit what the environment declares for it."""

from collections.abc import Iterator
from typing import Any

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.population.annotations import adapter_for, broken_rule
from fedrac.population.cells import BOOLEANS
from fedrac.population.params import Params
from fedrac.population.signature import Signature, signature_of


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
