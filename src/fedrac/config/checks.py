"""The checks that refuse an environment, and the setting `population.allow` that overrules one."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from fedrac.core.errors import BadInput, nearest

Check = Literal[
    "unused-argument",
    "running-normaliser",
    "ignored-seed",
    "long-episodes",
    "shared-state",
    "missing-wrappers",
    "missing-guard",
    "argument-type",
    "total-row",
    "similar-categories",
    "context-range",
    "missing-logs",
    "unlike-logs",
    "early-endings",
    "cut-episodes",
]
CHECKS: tuple[str, ...] = get_args(Check)


def refusal(check: Check, problem: str) -> BadInput:
    """Return the error for a failed check, which also says how to overrule that check.

    Args:
        check: The check's name, as `population.allow` takes it.
        problem: What is wrong and how to cure it, in whole sentences.
    """
    return BadInput(f'{problem} If this check misjudges it, set population.allow = ["{check}"].')


def _known_names(names: Any) -> Any:
    if not isinstance(names, list):
        raise ValueError(f'give a list of checks, as in ["{CHECKS[0]}"].')
    for name in names:
        if name not in CHECKS:
            raise ValueError(f"there is no check {name!r:.80}. {nearest(name, CHECKS)}")
    return names


Allowed = Annotated[list[Check], BeforeValidator(_known_names)]
