"""Find the numbers that an environment's functions read from its class or from a module.

JAX compiles them in, and the function that makes a client's environment may have set them. So two
clients can share compiled code only if these are the same.
"""

import inspect
from collections.abc import Iterator, Mapping
from functools import lru_cache
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

LIBRARIES = ("builtins", "fedrac", "flax", "gymnasium", "gymnax", "jax", "math", "numpy", "typing")
MOST_LEVELS = 4  # of containers and objects, inside one variable


def outside_numbers(env: Any) -> list[bytes]:
    """Return the present values of the class's attributes, and of the variables that it reads."""
    kind: type = type(env)
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    variables = [namespace.get(name) for namespace, name in _variables_read_by(kind)]
    return [number for value in [*members, *variables] for number in _numbers_in(value)]


@lru_cache(maxsize=64)
def _variables_read_by(kind: type) -> list[tuple[Mapping[str, Any], str]]:
    """Return each module's namespace and name that the methods mention, or what they call."""
    variables: list[tuple[Mapping[str, Any], str]] = []
    functions = list(_functions_in(kind))
    for function in functions:
        names = list(_names_in(function.__code__))
        namespaces = [function.__globals__]
        for namespace in namespaces:
            for name in names:
                value = namespace.get(name)
                variables.append((namespace, name))
                functions += [each for each in _functions_in(value) if each not in functions]
                is_module = isinstance(value, ModuleType) and _is_users(value.__name__)
                if is_module and not any(vars(value) is each for each in namespaces):
                    namespaces.append(vars(value))
    return variables


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """Yield the user's function that `value` is, or those of the class that it is."""
    members = [value]
    if inspect.isclass(value):
        members = [member for base in value.__mro__ for member in vars(base).values()]
    for member in members:
        function = member.fget if isinstance(member, property) else member
        function = inspect.unwrap(function) if callable(function) else None
        if isinstance(function, FunctionType) and _is_users(function.__module__):
            yield function


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _numbers_in(value: Any, levels: int = MOST_LEVELS) -> Iterator[bytes]:
    if isinstance(value, Number | str):
        yield repr(value).encode()
    elif hasattr(type(value), "__array__"):
        yield np.asarray(value).tobytes()
    elif levels:
        for part in _parts_of(value):
            yield from _numbers_in(part, levels - 1)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    kind = value if inspect.isclass(value) else type(value)
    is_record = _is_users(kind.__module__) and not inspect.ismodule(value)
    return list(getattr(value, "__dict__", {}).values()) if is_record else []


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in LIBRARIES
