"""Decide whether an argument from the command line is a number or text for its environment."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from fedrac.backends.pool import Crash, Pool
from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.sources import Spelled
from fedrac.core.errors import BadInput
from fedrac.rollouts.watchdog import watch

SECONDS_TO_IMPORT = 120

Question = tuple[str, str | None, tuple[str, ...]]  # an environment, its import path, arguments


def with_text_arguments(config: Config, is_machine: bool = True) -> Config:
    """Return `config` with text, as it was typed, for each argument that takes text.

    Args:
        config: Settings whose `population.kwargs` may come from the command line.
        is_machine: Whether importing the environment may open a machine's port. If so, a
            short-lived worker imports it.
    """
    env = config.population.env
    kwargs = config.population.kwargs
    names = tuple(_spelled_names(kwargs))
    if not names:
        return config
    ask = _ask if is_machine else _take_text
    texts = ask((env, config.import_path, names)) if isinstance(env, str) else []
    return with_values(config, {"population.kwargs": _settled(kwargs, texts)})


def _spelled_names(value: Any, name: str = "") -> Iterator[str]:
    """Yield the dotted name of each part of `value` that still has its spelling."""
    prefix = f"{name}." if name else ""
    if isinstance(value, Spelled):
        yield name
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _spelled_names(item, f"{prefix}{key}")


def _settled(value: Any, texts: list[str], name: str = "") -> Any:
    """Return `value` with the spelling of each part that `texts` names, and the others plain."""
    prefix = f"{name}." if name else ""
    if isinstance(value, dict):
        return {key: _settled(item, texts, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_settled(item, texts, f"{prefix}{n}") for n, item in enumerate(value)]
    if isinstance(value, Spelled):
        return value.spelling if name in texts else value.value
    return value


@lru_cache(maxsize=256)
def _ask(question: Question) -> list[str]:
    """Return the arguments that take text, without importing a user's module in this process."""
    env = question[0]
    if ":" not in env or env.startswith("fedrac."):  # no module of the user's is imported
        return _take_text(question)
    with Pool(1, _worker) as pool:
        [(_, _, answer)] = pool.run([question])
    if isinstance(answer, Crash):
        raise BadInput(f"Importing {env} failed: {answer.cause}.\n{answer.traceback}".rstrip())
    return list(answer)


def _worker() -> Callable[[Question], Any]:
    def answer(question: Question) -> list[str]:
        with watch(SECONDS_TO_IMPORT):
            return _take_text(question)

    return answer


def _take_text(question: Question) -> list[str]:
    from fedrac.population.signature import signature_of  # imports Gymnasium

    env, import_path, names = question
    try:
        signature = signature_of(Config(population={"env": env}, import_path=import_path))
    except BadInput:  # the command that makes the environment will say what is wrong with it
        return []
    return [name for name in names if signature.takes_text(name)]
