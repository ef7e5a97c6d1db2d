"""Let clients that differ only in their numbers share their compiled code.

JAX would make a constant of every attribute, and compile again for each client. So an
environment is taken apart into its numbers, which become arguments, and a blueprint of the rest.

An environment's functions may also read numbers from its class or from a module. JAX compiles those
in, so two clients can share compiled code only if they are the same.
"""

import hashlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property, lru_cache, partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import gymnasium as gym
import jax
import numpy as np

from fedrac.envs.functional.rules import Rules, Transition

DRAWS = "It draws from a generator of NumPy's or Python's, and not from the key that it is given."
CHANGES = "It changes its own attributes, and not only the state that it returns."


MOST_COMPILED = 64  # kept in memory, for each use

LIBRARIES = (
    "builtins",
    "fedrac",
    "flax",
    "gymnasium",
    "gymnax",
    "jax",
    "jaxlib",
    "math",
    "numpy",
    "typing",
)
MOST_LEVELS = 4  # of containers and objects, inside one variable


class Impure(Exception):
    pass


@contextmanager
def without_side_effects(env: Any) -> Iterator[None]:
    """Refuse a trace that changes `env`, and put the global generators back afterwards."""
    pythons = random.getstate()
    numpys = np.random.get_state()
    before, layout = _contents(env)
    try:
        yield
        is_same = map(np.array_equal, np.random.get_state(), numpys)
        if random.getstate() != pythons or not all(is_same):
            raise Impure(DRAWS)
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
    after, new_layout = _contents(env)
    if new_layout != layout or any(x is not y for x, y in zip(before, after, strict=True)):
        raise Impure(CHANGES)


def unless_a_generator(leaf: Any) -> Any:
    """Return `leaf` or, for a generator, something that refuses to be drawn from."""
    is_generator = isinstance(leaf, np.random.Generator | np.random.RandomState | random.Random)
    return _Refusal() if is_generator else leaf


class _Refusal:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Impure(DRAWS)


def _contents(env: Any) -> tuple[list[Any], Any]:
    """Return the environment's attributes as a tree's leaves, but for cached results."""
    kind = type(env)
    attributes = vars(env).items()
    kept = {k: x for k, x in attributes if not isinstance(getattr(kind, k, None), cached_property)}
    return jax.tree.flatten(kept)


@dataclass(frozen=True)
class Blueprint:
    """All of an environment's rules but its numbers. Equal ones compile to the same code."""

    tree: Any
    digest: bytes
    fixed: list[Any] = field(compare=False)  # the leaves, with None in the place of each number

    def rules(self, numbers: list[Any]) -> Rules:
        given = iter(numbers)
        leaves = [next(given) if leaf is None else leaf for leaf in self.fixed]
        rules: Rules = self.tree.unflatten(leaves)
        return rules


class Dynamics(NamedTuple):
    """An environment's rules, split into what is compiled and the numbers that may vary."""

    blueprint: Blueprint
    numbers: list[Any]
    spaces: tuple[gym.Space, gym.Space]
    info_keys: frozenset[str]


def dynamics_of(rules: Rules) -> Dynamics:
    """Return the rules as Dynamics. Raise what JAX does, if they cannot be compiled."""
    leaves, tree = jax.tree.flatten(
        rules._replace(env=_Object.of(rules.env), params=_opened(rules.params))
    )
    spaces = rules.spaces()
    shared = outside_numbers(rules.env)

    def split(is_number: Callable[[Any], bool]) -> Dynamics:
        numbers = [leaf for leaf in leaves if is_number(leaf)]
        fixed = [None if is_number(leaf) else leaf for leaf in leaves]
        described = cloudpickle.dumps((fixed, [np.shape(x) for x in numbers], shared))
        blueprint = Blueprint(tree, hashlib.sha256(described).digest(), fixed)
        tried = _trials(blueprint)
        if not tried:
            tried.append(_trial(blueprint, numbers, spaces[1]))
        if isinstance(tried[0], Exception):
            raise tried[0]
        return Dynamics(blueprint, numbers, spaces, tried[0])

    try:
        return split(_is_number)
    except Exception:  # as when Python's `if` asks about a number, which must then be a constant
        return split(lambda _: False)


def next_keys(key: jax.Array) -> jax.Array:
    """Return a key to use and one to keep, as Gymnasium's FunctionalJaxEnv does."""
    return jax.random.split(key)


def compiled_for_each_blueprint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `function(*static, rules, …)` into `compiled(blueprint, *static)(numbers, …)`.

    A cache of JAX's own would keep thousands, where every client has a blueprint of its own.
    """

    @lru_cache(MOST_COMPILED)
    def compiled(blueprint: Blueprint, *static: Any) -> Callable[..., Any]:
        return jax.jit(lambda numbers, *rest: function(*static, blueprint.rules(numbers), *rest))

    return compiled


@lru_cache(MOST_COMPILED)
def _trials(_blueprint: Blueprint) -> list[Any]:
    """Return the place that keeps what came of tracing a blueprint."""
    return []


def _trial(blueprint: Blueprint, numbers: list[Any], actions: Any) -> frozenset[str] | Exception:
    """Trace a blueprint, and return the keys of its infos, or why it cannot be traced."""
    keys: set[str] = set()
    guarded = replace(blueprint, fixed=list(map(unless_a_generator, blueprint.fixed)))

    def first_step(numbers: list[Any], action: Any) -> None:
        rules = guarded.rules(numbers)
        key = jax.random.PRNGKey(0)
        with without_side_effects(rules.env):
            state, _, info = rules.reset(key)
            transition: Transition = rules.step(key, state, action)
        keys.update(info, transition.info)

    try:
        jax.eval_shape(first_step, numbers, np.zeros(actions.shape or (), actions.dtype))
    except Exception as error:
        return error
    return frozenset(keys)


def _is_number(leaf: Any) -> bool:
    """Return whether `leaf` holds floats. An integer is often a size, so it stays fixed."""
    is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array)
    return isinstance(leaf, float) or (is_array and jax.numpy.issubdtype(leaf.dtype, np.floating))


class _Method(NamedTuple):
    function: Callable[..., Any]


class _Object:
    """An object as a tree of its attributes. Put together again, it is of its own class."""

    def __init__(self, kind: type, attributes: dict[str, Any]) -> None:
        self.kind = kind
        self.attributes = attributes

    @classmethod
    def of(cls, thing: Any) -> "_Object":
        return cls(type(thing), {k: _opened(_unbound(x, thing)) for k, x in vars(thing).items()})


def _opened(value: Any) -> Any:
    """JAX looks into a dataclass only if it is registered."""
    is_record = is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")
    return _Object.of(value) if is_record and jax.tree_util.all_leaves([value]) else value


def _unbound(value: Any, owner: Any) -> Any:
    """Return a method without its object, to which `transform(jax.jit)` leaves it tied."""
    if not callable(value):
        return value
    method = getattr(value, "__wrapped__", None) if isinstance(value, jax.stages.Wrapped) else value
    return (
        _Method(method.__func__)
        if isinstance(method, MethodType) and method.__self__ is owner
        else value
    )


def _rebuilt(kind: type, attributes: list[dict[str, Any]]) -> Any:
    thing: Any = object.__new__(kind)
    for name, value in attributes[0].items():
        vars(thing)[name] = partial(value.function, thing) if isinstance(value, _Method) else value
    return thing


jax.tree_util.register_pytree_node(_Object, lambda x: ([x.attributes], x.kind), _rebuilt)


def outside_numbers(env: Any) -> list[bytes]:
    """Return the present values of the class's attributes, and of the variables that it reads."""
    kind: type = type(env)
    attributes = (item for base in kind.__mro__ for item in vars(base).items())
    members = [x for name, x in attributes if not (name.startswith("__") or inspect.isfunction(x))]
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
