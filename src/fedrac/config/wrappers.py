"""The setting `population.wrappers`: what to put round each client's environment."""

import json
import sys
from typing import Annotated, Any

from pydantic import BeforeValidator

EXAMPLE = '[{ name = "gymnasium.wrappers:FrameStackObservation", stack_size = 4 }]'


def _checked(wrappers: Any) -> list[dict[str, Any]]:
    if not isinstance(wrappers, list):
        raise ValueError(f"give a list, as in {EXAMPLE}.")
    tables = [each if isinstance(each, dict) else {"name": each} for each in wrappers]
    tables = [table | {"name": _name_of(table.get("name"))} for table in tables]
    try:
        json.dumps(tables, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError(
            "a wrapper's arguments should be finite numbers, text, booleans, lists or tables. "
            "Bind anything else in a function of your own that takes the environment."
        ) from None
    return tables


def _name_of(wrapper: Any) -> str:
    """The policy file records it, so it needs a name that deployment can import."""
    if isinstance(wrapper, str) and all(wrapper.partition(":")):
        return wrapper
    module, name = getattr(wrapper, "__module__", "__main__"), getattr(wrapper, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, False) is wrapper:
        return f"{module}:{name}"
    raise ValueError(
        f'a wrapper\'s name should be "module:Name", not {wrapper!r:.80}, as in {EXAMPLE}. '
        "Apply one that cannot be imported in the function that makes the environment."
    )


Wrappers = Annotated[list[dict[str, Any]], BeforeValidator(_checked)]
