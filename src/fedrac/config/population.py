"""The settings that say who the clients are."""

import json
import sys
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedrac.config.base import (
    MAX_CLIENTS,
    Clients,
    Code,
    Common,
    Kept,
    PathText,
    Positive,
    Range,
    Section,
    Seed,
    Shared,
    function_or_none,
)
from fedrac.config.checks import Allowed
from fedrac.config.layers import DRAWS
from fedrac.core.errors import nearest

EXAMPLE = '[{ name = "gymnasium.wrappers:FrameStackObservation", stack_size = 4 }]'


MAX_CONTEXT = 100
MAX_COPIES = 1024
MAX_NAME = 80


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
    """Return a name by which deployment can import `wrapper`, for the policy's file."""
    if isinstance(wrapper, str) and all(wrapper.partition(":")):
        return wrapper
    module = getattr(wrapper, "__module__", "__main__")
    name = getattr(wrapper, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, False) is wrapper:
        return f"{module}:{name}"
    raise ValueError(
        f'a wrapper\'s name should be "module:Name", not {wrapper!r:.80}, as in {EXAMPLE}. '
        "Apply one that cannot be imported in the function that makes the environment."
    )


Wrappers = Annotated[list[dict[str, Any]], BeforeValidator(_checked)]
Speed = Annotated[float, Field(ge=1e-6, le=1e6)]


def _check_storable(value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "arguments should be finite numbers, text, booleans, lists or tables. "
            f"Bind anything else in the function that makes the environment ({error})."
        ) from error


def checked_names(names: list[str]) -> list[str]:
    """Return the sites' names, or raise ValueError. None may be a number, as commands take both."""
    for name in names:
        if len(name) > MAX_NAME or not name.isprintable() or name.strip().isdecimal():
            raise ValueError(
                f"a name is one line of up to {MAX_NAME} characters, and not a number. "
                f"{name!r:.100} will not do."
            )
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise ValueError(f"'{name}' would be the name of {count} sites. Give each its own.")
    return names


class Draw(Section):
    """How one argument differs between clients."""

    uniform: Range | None = None
    log_uniform: Range | None = None
    evenly_spaced: Range | None = None
    values: Annotated[list[Any], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_one_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict) or len(given) != 1 or None in given.values():
            raise ValueError(
                "give one of { uniform = [low, high] }, { log_uniform = [low, high] }, "
                "{ evenly_spaced = [low, high] } and { values = [a, b] }. "
                "A fixed value belongs in population.kwargs."
            )
        if (kind := next(iter(given))) not in DRAWS:
            raise ValueError(f"unknown draw '{kind}'. {nearest(kind, DRAWS)}")
        return given

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        low, high = self.uniform or self.log_uniform or self.evenly_spaced or (0, 0)
        if not 0 <= high - low < 1e300:
            raise ValueError(f"[{low}, {high}] is not a range from low to high.")
        if self.log_uniform and low <= 0:
            raise ValueError("log_uniform needs bounds above 0.")
        _check_storable(self.values)
        return self


class Population(Section):
    """Who the clients are."""

    env: Common[Code] = None
    """A Gymnasium id or `module:callable`. `module:Id-v0` imports what registers an id."""
    controller: Common[Code] = None
    """`module:callable`: [the controller to beat](controllers.md)."""
    clients: Common[Clients | None] = None
    """10, unless a table, maps, names or lists of `values` decide it."""
    kwargs: Common[dict[str, Any]] = Field(default_factory=dict)
    """Keyword arguments for every client's environment."""
    vary: Common[dict[str, Draw]] = Field(default_factory=dict)
    """[Arguments that differ](environments.md#clients) between clients."""
    table: Common[PathText] = None
    """A CSV file with [one client a row](environments.md#a-table-of-clients)."""
    name_column: Common[str | None] = None
    """The table's column of names."""
    context: Common[Shared[Annotated[list[str], Field(max_length=MAX_CONTEXT)]]] = Field(default=[])
    """The parameters that [the policy is told](unlike-clients.md#context)."""
    holdout: Common[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """The share of clients that is evaluated and never trained on."""
    step_seconds: Common[Shared[Positive | None]] = None
    """How long a step takes on a real machine. With it, steps are also counted in days."""
    seed: Shared[Seed] = 0
    """Draws the clients. It is separate, so that every training seed meets the same ones."""
    table_encoding: str | None = None
    """Such as `"cp1251"`, for a table that is not UTF-8, UTF-16 or Windows-1252."""
    names: Annotated[list[str], AfterValidator(checked_names)] = Field(default=[])
    """The clients' names, without a table."""
    maps: PathText = None
    """A folder of street maps, for [driving](driving.md)."""
    envs_per_client: Annotated[int, Field(ge=1, le=MAX_COPIES)] = 1
    """[Copies](environments.md#copies) of a client's environment that share its steps."""
    speeds: Annotated[list[Speed], Field(max_length=MAX_CLIENTS)] = Field(default=[])
    """[How fast](sites.md#slow-sites) each simulated client works. A short list repeats."""
    keep_alive: bool = False
    """Let [long episodes](environments.md#long-episodes) carry on from round to round."""
    fast_paths: bool = True
    """False steps JAX's environments, the robots and tabular problems through Gymnasium."""
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    """Seconds that one `reset` or `step` may take."""
    wrappers: Wrappers = Field(default=[])
    """[Wrappers](environments.md#wrappers) to put round each environment."""
    action_masks: Shared[bool] = True
    """Honour any [action masks](environments.md#action-masks)."""
    allow: Shared[Allowed] = Field(default=[])
    """The names of [checks](environments.md#checks) to overrule."""
    context_ranges: Shared[dict[str, Draw]] = Field(default={})
    """The context's ranges or categories, written as in `vary`."""
    added: Kept[Annotated[int, Field(ge=0)]] = 0  # these two follow a served run's roster
    revoked: Kept[list[Annotated[int, Field(ge=0)]]] = Field(default=[])

    @property
    def wrapper_names(self) -> list[str]:
        return [wrapper["name"] for wrapper in self.wrappers]

    @property
    def founders(self) -> int:
        """Return how many clients the run began with."""
        return max(0, (self.clients or 0) - self.added)

    @field_validator("env")
    @classmethod
    def _is_name_or_callable(cls, env: Any) -> Any:
        if not (env is None or isinstance(env, str) or callable(env)):
            raise ValueError(
                'give a Gymnasium id, "module:callable", or a function that makes one.'
            )
        return env

    @field_validator("context", mode="before")
    @classmethod
    def _lists_each_once(cls, names: Any) -> Any:
        if not isinstance(names, list) or len(set(map(str, names))) < len(names):
            raise ValueError('give a list that has each name once, as in ["mass", "length"].')
        return names

    @field_validator("controller")
    @classmethod
    def _is_code(cls, controller: Any) -> Any:
        return function_or_none(controller)

    @field_validator("table_encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                f'{name!r:.80} is unknown. Give a name such as "cp1251", "shift_jis" or "utf-8".'
            ) from None
        return name

    @model_validator(mode="after")
    def _arguments_are_clear(self) -> Self:
        if twice := sorted(self.kwargs.keys() & self.vary.keys()):
            raise ValueError(f"'{twice[0]}' is in both kwargs and vary. Keep one.")
        if unused := sorted(self.context_ranges.keys() - set(self.context)):
            raise ValueError(f"'{unused[0]}' is in context_ranges, but not in context.")
        _check_storable(list(self.kwargs.values()))
        return self
