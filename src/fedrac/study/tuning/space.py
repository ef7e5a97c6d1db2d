"""The [tune] table: which settings to search, and how to judge them."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from fedrac.config import Config
from fedrac.config.base import Section, explained, fields_of, values_of
from fedrac.config.layers import DRAWS, Table
from fedrac.config.population import Draw
from fedrac.config.schema import STOPS
from fedrac.core.errors import BadInput

Space = dict[str, Draw]  # by a setting's dotted name

# With any of these searched, scores would not compare.
FIXED = ("seed", "preset", "population", "evaluation", "privacy", "federation.rounds")
LEAST_DIGITS = 3
ROUNDING = 0.005  # the most that it may move a value, as a share of the range


class Tuning(Section):
    """[A search](studies.md#tuning) for better settings."""

    space: Space = Field(default_factory=dict)
    """A range or a list for any dotted setting."""
    measure: Literal["final", "worst"] = "final"
    """The last evaluation's mean return, or its worst client's."""
    seeds: Annotated[int, Field(ge=2, le=1000)] = 5
    """How many seeds confirm the winner."""
    wave: Annotated[int, Field(ge=1, le=1024)] = 8
    """Trials that run side by side. Raise it to use more than eight cores."""


class _File(Section):
    """Puts `tune.` before the keys in messages."""

    tune: Tuning


def read_tuning(table: Any) -> Tuning:
    """Return a [tune] table's settings, or raise BadInput."""
    if isinstance(table, dict) and isinstance(table.get("space"), dict):
        table = table | {"space": _by_setting(table["space"])}
    try:
        tuning = _File(tune=table).tune
    except ValidationError as error:
        raise explained(error, _File) from None
    for key, draw in tuning.space.items():
        if key in FIXED or key.partition(".")[0] in FIXED:
            raise BadInput(f"tune.space cannot vary {key}: every trial must be scored alike.")
        if draw.evenly_spaced:
            raise BadInput(f"tune.space.{key} takes uniform, log_uniform or values.")
    return tuning


def check_tunable(config: Config, tuning: Tuning) -> None:
    """Raise BadInput for settings under which a search could not finish."""
    if config.privacy.epsilon:
        raise BadInput(
            "privacy.epsilon does not cover a search: every trial would spend the whole budget, "
            "and the scores that choose the winner have no noise. Tune on simulated clients with "
            "--set privacy.epsilon=false, and then train best.toml with epsilon."
        )
    if stops := values_of(config, STOPS):
        raise BadInput(
            f"A search compares runs that do all their rounds. Leave {min(stops)} out, "
            "and give it when you train best.toml."
        )
    if config.privacy.secure_aggregation and tuning.measure == "worst":
        raise BadInput(
            "Secure aggregation hides each client's return, so there is no worst one to tune for. "
            'Set tune.measure = "final".'
        )


def default_space(config: Config) -> Space:
    """Return ranges for the settings that most often decide whether this run learns."""
    if config.uses_sac:
        return {
            "sac.learning_rate": Draw(log_uniform=[2e-4, 3e-3]),
            "sac.gamma": Draw(values=[0.9, 0.95, 0.99, 0.997]),
            "sac.target_entropy": Draw(uniform=[-2, 0]),
        }
    ppo = config.ppo
    federation = config.federation
    rate = ppo.learning_rate or 0.001
    key = "ppo.learning_rate"
    if federation.server_optimizer != "sgd":  # then that rate sets the length of a step
        rate = federation.server_learning_rate or 0.01
        key = "federation.server_learning_rate"
    space = {
        key: Draw(log_uniform=[rate / 5, rate * 5]),
        "ppo.gamma": Draw(values=[0.9, 0.95, 0.99, 0.997]),
        "ppo.gae_lambda": Draw(uniform=[0.7 if ppo.adaptive else 0.8, 0.98]),
    }
    if not ppo.adaptive:
        space["ppo.standardise_advantages"] = Draw(values=[False, True])
    if ppo.objective == "kl":
        space["ppo.kl_target"] = Draw(log_uniform=[0.005, 0.1])
    if not config.start_from and federation.start == "random":
        space["ppo.initial_std"] = Draw(log_uniform=[0.05, 1.5])
    return space


def suggest(trial: Any, space: Space, start: Config) -> Table:
    """Ask an Optuna trial for a value of each setting."""
    chosen = {}
    for key, draw in space.items():
        low, high = draw.uniform or draw.log_uniform or (0, 0)
        log = bool(draw.log_uniform)
        if draw.values:  # by index, as a value may be a list or a class
            chosen[key] = draw.values[trial.suggest_categorical(key, range(len(draw.values)))]
        elif _is_whole(key, low, high, start):
            chosen[key] = trial.suggest_int(key, round(low), round(high), log=log)
        else:
            chosen[key] = _rounded(trial.suggest_float(key, low, high, log=log), low, high)
    return chosen


def count_choices(space: Space, start: Config) -> float:
    """Return how many different trials there can be. It is infinite for a range of real numbers."""
    count = 1.0
    for key, draw in space.items():
        low, high = draw.uniform or draw.log_uniform or (0, 0)
        if draw.values:
            count *= len(draw.values)
        elif _is_whole(key, low, high, start):
            count *= round(high) - round(low) + 1
        elif low < high:
            return math.inf
    return count


def _is_whole(key: str, low: float, high: float, start: Config) -> bool:
    """Return whether a setting takes only whole numbers."""
    if key in fields_of(Config):
        return type(values_of(start, [key]).get(key)) is int
    # An option has no declared type, and `mu = 1` may well stand for 1.0.
    is_int = type(start.federation.options.get(key.rpartition(".")[2])) is int
    return is_int and float(low).is_integer() and float(high).is_integer()


def _rounded(value: float, low: float, high: float) -> float:
    """Return `value` with few enough digits to be typed, but enough for its range."""
    for digits in range(LEAST_DIGITS, 18):
        rounded = float(f"{value:.{digits}g}")
        if abs(rounded - value) <= ROUNDING * (high - low):
            break
    return min(max(rounded, low), high)


def _by_setting(table: Table) -> Table:
    """TOML reads an unquoted `ppo.gamma = {…}` as a table within a table."""
    flat: Table = {}
    for name, value in table.items():
        if isinstance(value, dict) and value and not value.keys() & DRAWS:
            flat |= {f"{name}.{key}": draw for key, draw in _by_setting(value).items()}
        else:
            flat[name] = value
    return flat
