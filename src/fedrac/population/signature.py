"""What an environment's own code says about its arguments."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, NoneType, SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from gymnasium.envs.registration import EnvSpec, load_env_creator

from fedrac.config import Config
from fedrac.population.annotations import (
    adapter_for,
    alternatives,
    broken_rule,
    is_text,
)
from fedrac.population.factory import argument_names, find_creator

NOT_ONLY_TEXT = ("auto",)  # as a default, it stands for a number that is worked out


@dataclasses.dataclass(frozen=True)
class Signature:
    """The arguments that an environment takes, as far as its code shows."""

    names: list[str]
    takes_others: bool  # through **kwargs
    annotations: dict[str, tuple[Any, Any]]  # each as written, and the code that wrote it
    defaults: dict[str, Any]  # also those of a partial or a Gymnasium id
    words: set[str]  # the text in its code, which shows what it looks up in **kwargs
    is_robot: bool

    def asks_for(self, argument: str) -> bool:
        """Return whether the code names `argument`, or looks it up in its **kwargs."""
        return argument in self.names or (self.takes_others and argument in self.words)

    def default_of(self, name: str) -> Any:
        """Return the default of an argument, or of a part of one. None if it has none."""
        argument, *parts = name.split(".")
        default: Any = self.defaults.get(argument)
        if isinstance(default, dataclasses.Field) and callable(default.default_factory):
            default = default.default_factory()
        for part in parts:
            is_table = isinstance(default, Mapping)
            default = default.get(part) if is_table else getattr(default, part, None)
        return default

    def annotation_of(self, name: str) -> Any:
        """Return the type of an argument, or of a part of one. Any if nothing tells.

        Without an annotation, a text default means text.
        """
        if (declared := self.declared(name)) is not Any:
            return Any if _contradicts(declared, self.default_of(name)) else declared
        default = self.default_of(name)
        return str if type(default) is str and default not in NOT_ONLY_TEXT else Any

    def takes_text(self, name: str) -> bool:
        """Return whether the argument takes text and no numbers."""
        return is_text(self.annotation_of(name))

    def declared(self, name: str) -> Any:
        """Return the annotation in the environment's code, or Any if there is none."""
        argument, *parts = name.split(".")
        if argument not in self.annotations:
            return Any
        annotation = _evaluated(*self.annotations[argument])
        for part in parts:
            annotation = _annotation_of_part(annotation, part)
        return annotation


def signature_of(config: Config) -> Signature:
    """Return the signature of the run's environment."""
    names, takes_others = argument_names(config)
    creator: Any = find_creator(config)
    bound: dict[str, Any] = {}
    if registered := isinstance(creator, EnvSpec):
        entry = creator.entry_point
        bound = creator.kwargs
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    while isinstance(creator, partial):
        creator, bound = creator.func, creator.keywords | bound
    annotations = {}
    defaults = {}
    words = set(bound)
    for function in reversed(list(_functions(creator))):
        words |= set(_texts(getattr(function, "__code__", None)))
        for parameter in _parameters(function):
            annotations[parameter.name] = parameter.annotation, function
            if parameter.default is not parameter.empty:
                defaults[parameter.name] = parameter.default
    fields = dataclasses.fields(creator) if dataclasses.is_dataclass(creator) else ()
    for field in fields:
        if field.name in annotations:
            annotations[field.name] = field.type, creator
        if callable(field.default_factory):
            defaults[field.name] = field
    bases = [base.__name__ for base in getattr(creator, "__mro__", ())]
    is_robot = registered and "MujocoEnv" in bases
    return Signature(names, takes_others, annotations, defaults | bound, words, is_robot)


def _functions(creator: Any) -> Iterator[Any]:
    """Yield the functions that receive the arguments. A class's **kwargs go to its base's."""
    if not inspect.isclass(creator):
        yield inspect.unwrap(creator if inspect.isroutine(creator) else creator.__call__)
        return
    for base in (base for base in creator.__mro__ if "__init__" in vars(base)):
        yield (function := inspect.unwrap(vars(base)["__init__"]))
        if not any(p.kind is p.VAR_KEYWORD for p in _parameters(function)):
            break
    yield creator  # which may declare a signature of its own, as a pydantic model does


def _parameters(function: Any) -> list[inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return list(inspect.signature(function).parameters.values())
    return []


def _evaluated(annotation: Any, owner: Any) -> Any:
    """Evaluate one annotation, so that a name imported for type checkers spoils no other."""
    scope = getattr(owner, "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
    holder = SimpleNamespace(__annotations__={"argument": annotation})
    with suppress(Exception):
        if annotation is not inspect.Parameter.empty:
            return get_type_hints(holder, scope, include_extras=True)["argument"]
    return Any


def _annotation_of_part(parent: Any, part: str) -> Any:
    kinds = [kind for kind in alternatives(parent) if kind is not NoneType]
    if len(kinds) != 1:
        return Any
    parent = kinds[0]
    inner = get_args(kinds[0])
    if get_origin(parent) in (dict, Mapping, list, Sequence) and inner:
        return inner[-1]
    with suppress(Exception):  # a pydantic model keeps a field's constraints apart
        return parent.model_fields[part].rebuild_annotation()
    with suppress(Exception):  # a dataclass or a TypedDict
        return get_type_hints(parent, include_extras=True)[part]
    return Any


def _contradicts(annotation: Any, default: Any) -> bool:
    """Return whether a plain default breaks its own annotation, as in `gain: int = 0.5`."""
    adapter = adapter_for(annotation) if type(default) in (int, float, str) else None
    return bool(adapter and broken_rule(adapter, default, strict=isinstance(default, str)))


def _texts(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for inner in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _texts(inner)
