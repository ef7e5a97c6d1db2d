"""The settings that a coordinator sends, and the limits that a site holds them to.

Those that say how environments are stepped are only requirements, to which each site must agree.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from fedrac.config import Config, Population
from fedrac.config.base import (
    MAX_CLIENTS,
    Section,
    Tag,
    explained,
    names_a_class,
    off_default,
    plain,
    tagged,
    tagged_values,
    values_of,
    with_values,
)
from fedrac.config.federation import LEARNERS, STRATEGY_LOSSES
from fedrac.config.layers import nested
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.federation.server.strategy_checks import overrides
from fedrac.learners.registry import learner_for
from fedrac.population.context import describe_context
from fedrac.sites import protocol, wire
from fedrac.sites.protocol import printable

STEPPING = ("keep_alive", "timeout", "fast_paths")

# A client's code, and the flag with which a site names its own copy. Code is never sent.
CLIENT_CODE = {
    "ppo.loss": "--loss",
    "federation.transform": "--transform",
    "federation.codec": "--codec",
    "federation.learner": "--learner",
    "network.module": "--network",
    "safety.guard": "--guard",
}
# A site may add the others by itself.
SAME_EVERYWHERE = ("federation.codec", "federation.learner", "network.module")

RANDOM_START = (
    "This run starts from a random policy, which would drive this site's machine in place of its "
    "controller. If that is safe here, add --allow-random. Otherwise have every site name a "
    "controller, or have the coordinator set federation.start."
)

Limit = Annotated[int, Field(ge=1)]


MOST_BYTES_IN_ALL = 2_000_000_000  # which the coordinator may have to hold at once
MOST_BYTES_FOR_A_SITE = 64_000_000
OTHER_COPIES = 3  # of both networks, in the same task
SMALLEST = Spaces(
    {"kind": "Box", "shape": [1]},
    {"kind": "Discrete", "shape": [], "sizes": [1], "starts": [0], "dtype": "int64"},
)


class _Wrapper(Section):
    """Enough to compare a wrapper with a site's own, and too little to import it."""

    name: str  # without its module, as a site may keep it in another
    arguments: str  # a hash


class Requirements(Section):
    """How the run wants every site's environment to be stepped."""

    keep_alive: bool = False
    timeout: Annotated[float, Field(gt=0, le=1e6)] | None = None
    fast_paths: bool = True
    wrappers: list[_Wrapper] = Field(default=[])


def requirements_of(population: Population) -> dict[str, Any]:
    """Return the run's requirements as plain data. It is empty if the run has none."""
    required = off_default(population, STEPPING)
    if population.wrappers:
        required["wrappers"] = [_summary(table).model_dump() for table in population.wrappers]
    return required


def meet(required: Requirements, own: Population) -> dict[str, Any]:
    """Return the population's settings that a site takes over from the run.

    It raises BadInput where the site's owner has to act: only they may name code, or leave a
    machine running between rollouts.
    """
    if required.keep_alive and not own.keep_alive:
        raise BadInput(
            "This run has population.keep_alive: an environment stays open in mid-episode while "
            "its site waits. If that is safe here, add: --keep-alive"
        )
    _check_wrappers(required.wrappers, [_summary(table) for table in own.wrappers])
    settings: dict[str, Any] = {} if required.fast_paths else {"fast_paths": False}
    if required.timeout is None:
        return settings
    if "timeout" not in own.model_fields_set:
        return settings | {"timeout": required.timeout}
    if own.timeout > required.timeout:
        raise BadInput(
            f"This run has population.timeout = {required.timeout:g}, and --timeout is "
            f"{own.timeout:g}. Leave --timeout out, or lower it."
        )
    return settings


def _check_wrappers(required: list[_Wrapper], own: list[_Wrapper]) -> None:
    """Raise BadInput unless the run's wrappers are the site's outermost ones."""
    outermost = own[-len(required) :] if required else []
    if outermost == required:
        return
    names = [wrapper.name for wrapper in required]
    has_the_same_names = [wrapper.name for wrapper in outermost] == names
    fault = "gives them other arguments" if has_the_same_names else "does not end with them"
    raise BadInput(
        f"This run has the wrappers {printable(', '.join(names))}, and this site's --wrapper "
        f"{fault}. Code never travels to a site: ask for the run's population.wrappers, and add "
        "each in that order, as --wrapper '{name=\"module:Name\", key=value}'"
    )


def _summary(table: dict[str, Any]) -> _Wrapper:
    arguments = {key: value for key, value in table.items() if key != "name"}
    as_floats = json.loads(json.dumps(arguments), parse_int=float)  # so that 1 is 1.0
    digest = hashlib.sha256(json.dumps(as_floats, sort_keys=True).encode()).hexdigest()
    return _Wrapper(name=table["name"].replace(":", ".").rpartition(".")[2], arguments=digest)


class Limits(Section):
    """The most that a coordinator may ask of this site."""

    weights: Limit = 2_000_000  # in both networks
    activations: Limit = 100_000_000  # steps × the width of every layer
    steps: Limit = 100_000
    epochs: Limit = 100
    episodes: Limit = 100
    updates: Limit = 10_000
    buffer: Limit = 1_000_000


class _Message(Section):
    client: Annotated[int, Field(ge=0, lt=MAX_CLIENTS)]
    settings: dict[str, Any]
    code: list[str] = Field(default_factory=list)  # keys of CLIENT_CODE, never their values
    options: dict[str, bool | int | float] = Field(default_factory=dict)
    requirements: Requirements = Requirements()
    learner: Literal["ppo", "sac"] = "ppo"
    strategy: str = "fedavg"  # only a built-in one that brings a loss
    reward: str | None = None  # the logs' column, and never a function
    continues: bool = False  # from another run's policy, so it is not random and imitates nothing
    has_begun: bool = False  # any start from the controller is over
    start_is_open: bool = False  # it is not random, if all the sites turn out to name a controller


def limits_from(given: Mapping[str, Any]) -> Limits:
    """Return the limits that --limit gives, or raise BadInput."""
    try:
        return Limits(**given)
    except ValidationError as error:
        raise BadInput(f"--limit: {explained(error, Limits)}") from None


def shared_keys() -> list[str]:
    """Return the names of all the settings that a coordinator may set."""
    return tagged(Config, Tag.SHARED)


def encode_settings(config: Config, client: int, has_begun: bool = False) -> bytes:
    """Return the message that tells a site its number and the run's settings."""
    message = {"client": client, "settings": tagged_values(config, Tag.SHARED)}
    if config.uses_sac:
        message["learner"] = "sac"
    if code := list(_code_in(config)):
        message |= {"code": code, "options": config.federation.options}
    if config.federation.strategy in STRATEGY_LOSSES:
        message["strategy"] = config.federation.strategy
    if requirements := requirements_of(config.population):
        message["requirements"] = requirements
    if config.logs.reward_column:
        message["reward"] = config.logs.reward_column
    if config.start_from:
        message["continues"] = True
    if has_begun and config.starts_from == "controller":
        message["has_begun"] = True
    if config.sites.start_is_open:
        message["start_is_open"] = True
    return json.dumps(plain(message)).encode()


def _code_in(config: Config) -> dict[str, Any]:
    """Return those settings of CLIENT_CODE that name the user's own code."""
    return {key: x for key, x in off_default(config, CLIENT_CODE).items() if x not in LEARNERS}


def check_options(config: Config) -> None:
    """Refuse text in federation.options, as it could name a file to a site's own code."""
    if not _code_in(config):
        return
    for name, value in config.federation.options.items():
        if not isinstance(value, int | float):
            raise BadInput(
                f"federation.options.{name} would go to the sites, for their own code. "
                "Only numbers and booleans can."
            )


def decode_settings(body: bytes, own: Config) -> tuple[int, Config]:
    """Return the site's number, and the run's settings with the environment of `own`."""
    try:
        message = _Message.model_validate_json(body)
        if foreign := sorted(message.settings.keys() - set(shared_keys())):
            raise BadInput(f"'{foreign[0]}' is not a coordinator's to set.")
        if message.strategy not in ("fedavg", *STRATEGY_LOSSES):
            raise ValueError
        if not CLIENT_CODE.keys() >= set(message.code):
            raise ValueError
        if names_a_class(message.reward):
            raise ValueError
        own_code = _code_in(own)
        own_logs = {f"logs.{name}": x for name, x in plain(own.logs).items() if x}
        asked = "references" in own.evaluation.model_fields_set  # a real machine is no toy
        allowed = {"evaluation.references": own.evaluation.references if asked else ["controller"]}
        options = {"federation.options": message.options, "federation.strategy": message.strategy}
        table = nested(
            message.settings
            | {"federation.learner": message.learner, "logs.reward": message.reward}
            | own_code
            | own_logs
            | allowed
            | options
        )
        population = own.population.model_dump(exclude_unset=True) | table.get("population", {})
        config = Config(**table | {"population": population, "import_path": own.import_path})
        if config.population.context_ranges.keys() != set(config.population.context):
            raise BadInput("A context comes without its range.")
        if config.federation.mode != "federated":
            raise BadInput("Sites only train in mode 'federated'.")
    except ValueError as error:
        cause = printable(str(error)) if isinstance(error, BadInput) else "They are malformed."
        raise BadInput(f"The coordinator's settings are refused: {cause}") from None
    for key in message.code:
        if key not in own_code:
            raise BadInput(
                f"This run has its own {key}, and code never travels to a site. "
                f"Ask for its file, read it, and add: {CLIENT_CODE[key]} module:Name"
            )
    for key in own_code.keys() & SAME_EVERYWHERE:
        if key not in message.code:
            raise BadInput(f"This run has no {key} of its own, so leave {CLIENT_CODE[key]} out.")
    config = with_values(config, {"sites.start_is_open": message.start_is_open})
    _check_controller(config, own, message)
    own_terms = meet(message.requirements, own.population)
    excused = ["missing-logs"] if message.continues else []
    own_terms["allow"] = sorted({*config.population.allow, *own.population.allow, *excused})
    return message.client, with_values(config, {f"population.{k}": x for k, x in own_terms.items()})


def _check_controller(config: Config, own: Config, message: _Message) -> None:
    """Raise BadInput if the site lacks a controller that is needed, or must be asked first."""
    start = "run" if message.continues else config.federation.start
    if own.population.controller:
        if start == "random" and not (message.start_is_open or own.site.allow_random):
            raise BadInput(RANDOM_START)
        return
    if start == "controller" and not message.has_begun:
        reason = "This run starts from a controller (federation.start)"
    elif config.needs_controller or own.site.max_correction:
        reason = 'A bounded correction, a guard and a limit of "controller" each need a controller'
    else:
        return
    raise BadInput(
        f"{reason}, and this site has none. Name it as module:callable, with --controller."
    )


def check_limits(config: Config, spaces: Spaces, limits: Limits) -> None:
    """Raise BadInput if the run asks more of a site than its `limits` allow."""
    for what, asked, name in _demands(config, spaces):
        if asked > getattr(limits, name):
            raise BadInput(
                f"The coordinator asks for {what} = {asked:,}, and this site's limit is "
                f"{getattr(limits, name):,}. To allow it, add: --limit {name}={asked}"
            )


def _demands(config: Config, spaces: Spaces) -> Iterator[tuple[str, int, str]]:
    """Yield what is asked for, how much of it, and the name of the limit that applies."""
    for key, value in values_of(config, shared_keys()).items():
        name = key.replace(".", "_").rpartition("_")[2]
        if name in Limits.model_fields and isinstance(value, int):
            yield key, value, name
    learner = learner_for(config, spaces)
    units = spaces.step_size + learner.hidden_units
    steps = config.ppo.plays * config.steps_in(config.federation.rounds)
    yield "steps with their twins", steps, "steps"
    yield "steps in all local rollouts", config.federation.local_rollouts * steps, "steps"
    samples = config.sac.updates * config.sac.batch_size if config.uses_sac else steps
    yield "activations", samples * units, "activations"
    yield "weights", sum(learner.sizes.values()), "weights"


def check_diagnostics(config: Config, spaces: Spaces | None) -> None:
    """Refuse diagnostics whose critics would not fit in a round's messages.

    Each of a round's sites is sent the critics of all. Before any site has told its `spaces`, the
    smallest ones stand in.
    """
    if not config.diagnostics.every:
        return
    each = 4 * _sizes(config, spaces or SMALLEST)["critic"]
    most = min(MOST_BYTES_FOR_A_SITE // each, math.isqrt(MOST_BYTES_IN_ALL // each))
    if (sites := _most_in_a_round(config)) > max(most, wire.COPIES_IN_A_TASK - OTHER_COPIES):
        raise BadInput(
            f"Diagnostics would send {sites:,} critics to each of a round's {sites:,} sites, "
            f"{sites**2 * each / 1e9:,.1f} GB or more. The limits are {MOST_BYTES_IN_ALL / 1e9:g} "
            f"GB, and {MOST_BYTES_FOR_A_SITE / 1e6:g} MB for one site. Lower "
            "federation.clients_per_round, or set diagnostics.every = 0."
        )


def most_reply_bytes(config: Config, spaces: Spaces, sizes: dict[str, int]) -> int:
    critics = MOST_BYTES_FOR_A_SITE if config.diagnostics.every else 0
    return wire.most_task_bytes(spaces, sizes) + protocol.MAX_JSON_BYTES + critics


def _most_in_a_round(config: Config) -> int:
    """Return how many sites a round may have. A strategy that selects may take them all."""
    chooses = overrides(config, "select_participants")
    return (config.population.clients if chooses else config.federation.clients_per_round) or 1


def _sizes(config: Config, spaces: Spaces) -> dict[str, int]:
    return learner_for(config, with_the_runs_inputs(config, spaces)).sizes


def with_the_runs_inputs(config: Config, spaces: Spaces) -> Spaces:
    """Return a site's `spaces` with the run's context, and any correction."""
    context = describe_context(config.population, [])
    return replace(spaces, context=context, correction=config.safety.max_correction)
