"""Find a client's log, check that the settings describe it, and read its steps."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.core.errors import BadInput, import_extra
from fedrac.core.plugins import UNNAMED, load_callable
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions, MixedActions
from fedrac.logs.rows import BadLog, in_order
from fedrac.logs.steps import as_uncorrected_steps, steps_in
from fedrac.population.clients import Params, listed_name
from fedrac.rollouts.trajectory import Rollout

ONE_EPISODE = (
    "neither logs.episode nor logs.time is set, so each row is taken to follow the one before it."
)


def log_file(config: Config, client: int, params: Params) -> Path | None:
    """Return where a client's log should be, or None if the run has none."""
    if not config.logs.path:
        return None
    population = config.population
    name = params.get(population.name_column or "", listed_name(population, client) or client)
    return Path(config.logs.path.replace("{name}", str(name)))


def log_files(config: Config, clients: Sequence[Params]) -> list[Path]:
    """Return each file that the clients' logs are in, once."""
    logs = dict.fromkeys(log_file(config, *client) for client in enumerate(clients))
    found = (file for log in logs if log for file in (log, *sorted(log.rglob("*"))))
    return [file for file in found if file.is_file()]


def check_log(config: Config, client: int, params: Params, spaces: Spaces) -> Path | None:
    """Return a client's log, once its header is known to fit. It is None if it may have none."""
    spaces = spaces.uncorrected
    path = log_file(config, client, params)
    if not (path or config.starts_from == "logs"):
        return None
    if not (path and path.exists()):
        if "missing-logs" in config.population.allow:
            return None
        problem = f"There is no log {path}." if path else "This run starts from logs."
        raise refusal("missing-logs", f"{problem} Name this client's in logs.path.")
    if spaces.images or isinstance(spaces.actions, MixedActions):
        raise BadInput("Logs do not work with images, or with Dict or Tuple actions.")
    if not path.is_dir():
        _check_names(config, spaces)
        _reward_function(config)
        with _naming(path):
            import_extra("fedrac.logs.tables", "logs").open_table(path, config.logs.columns)
    return path


def read_log(config: Config, client: int, params: Params, spaces: Spaces) -> Rollout | None:
    """Return a client's recorded steps, or None if it has no log. Their rewards may be all 0."""
    if not (path := check_log(config, client, params, spaces)):
        return None
    actions = spaces.env_actions
    assert not isinstance(actions, MixedActions)
    settings = config.logs
    with _naming(path):
        if path.is_dir():
            rows = import_extra("fedrac.logs.datasets", "logs").read_rows(path, spaces.uncorrected)
        else:
            rows = import_extra("fedrac.logs.tables", "logs").read_rows(path, settings)
        order, follows = in_order(rows, config.population.step_seconds)
        reward = _reward_function(config)
        log = steps_in(rows, order, follows, actions, settings.steps, reward)
    if spaces.correction:
        log = as_uncorrected_steps(log, cast(BoxActions, actions))
    if rows.episodes is None and rows.times is None:
        log = log.with_warning(ONE_EPISODE)
    return log._replace(warnings=tuple(f"{path}: {warning}" for warning in log.warnings))


def _check_names(config: Config, spaces: Spaces) -> None:
    settings = config.logs
    actions = spaces.actions
    sizes = {
        "observation": (settings.observation, spaces.observation_size),
        "action": (settings.action, len(actions.choices) or actions.outputs),
    }
    for role, (names, size) in sizes.items():
        if len(names) != size:
            raise BadInput(
                f"logs.{role} names {len(names)} columns, and the environment's flattened {role} "
                f"has {size} numbers. Its spaces are {spaces}."
            )
    if config.uses_sac and config.federation.rounds and not settings.reward:
        raise BadInput(
            "SAC learns from the logs' rewards. Give logs.reward a column or a function."
        )


def _reward_function(config: Config) -> Callable[..., float] | None:
    reward = config.logs.reward
    if reward == UNNAMED:
        raise BadInput(
            "This run's logs.reward was a Python object, which no file holds. In Python, pass it "
            "again: fedrac.resume(folder, reward=…)."
        )
    if not reward or config.logs.reward_column:
        return None
    return reward if callable(reward) else load_callable(reward, config.import_path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn a refusal of a log, or its reader's own error, into BadInput that names the file."""
    try:
        yield
    except BadInput:
        raise
    except BadLog as error:
        raise BadInput(f"{path}: {error}") from None
    except (OSError, ValueError, KeyError, NotImplementedError, csv.Error) as error:
        raise BadInput(f"{path} cannot be read as a log: {str(error)[:300]}") from None
