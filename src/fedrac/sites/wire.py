"""Tasks and reports as bytes: safetensors, with one array that holds a little JSON."""

import json
import re
from dataclasses import replace
from typing import Annotated, Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, Field

from fedrac.config.base import Section
from fedrac.config.federation import Exchanges
from fedrac.config.schema import MAX_EPISODES
from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import (
    MAX_ANOMALIES,
    NETWORKS,
    Anomaly,
    Ending,
    Failure,
    FailureCode,
    Outcome,
    Payloads,
    Player,
    Report,
    Step,
    Task,
)
from fedrac.learners.protocol import Steering, Turn
from fedrac.rollouts.trajectory import LEGAL_ACTIONS
from fedrac.sites.protocol import Malformed

# Nothing else leaves a site, as even the name of an environment's own count could hold its data.
METRICS = (
    *("return", "episodes", "tally/collisions", "tally/cut"),
    *("kl", "entropy", "critic_loss", "explained_variance"),
    *("kappa", "omega", "critic_error_local", "global_critic_error_local"),
    *("episode_length", "early_terminations", "advantage_correlation", "advantage_rms"),
    *("mean_reward", "mean_value", "imitation_error", LEGAL_ACTIONS),
)
LARGEST_METRIC = 1e30  # so that no sum of them overflows
ENVELOPE_BYTES = 65_536
RETURNS_BYTES = 52 * MAX_EPISODES  # as JSON, with their endings and lengths
COPIES_IN_A_TASK = 64  # of the networks: room for a strategy's corrections, and for diagnostics
SITE_FAILED = "it failed at the site, whose own log says why"


class _Turn(Section):
    number: Annotated[int, Field(ge=0)]
    total: Exchanges
    advantage_scale: Annotated[float, Field(gt=0)] | None


class _TaskFacts(Section):
    kind: Literal[
        "calibrate", "demonstrate", "imitate", "train", "diagnose", "evaluate", "score", "sum"
    ]
    round: Annotated[int, Field(ge=0, le=1_000_000)]
    beta: Annotated[float, Field(gt=0)]
    proximal: dict[Literal["actor", "critic"], float | None]  # for each network to fit
    settings: dict[str, int | float] = Field(default_factory=dict)
    turn: _Turn | None = None
    player: Player | None = None
    fresh: bool = False
    exploration: tuple[Annotated[float, Field(ge=0)], ...] = ()
    step: Step | None = None
    generation: Annotated[int, Field(ge=0, le=1_000_000)] = 0


class _ReportFacts(Section):
    model_config = ConfigDict(allow_inf_nan=True)  # screening names a divergence

    failed: bool = False  # all that is said of an error
    forgot: bool = False
    steps: Annotated[int, Field(ge=0, le=2**31)] = 0
    metrics: dict[str, float] = Field(default_factory=dict)
    returns: tuple[float, ...] = ()
    endings: tuple[Ending, ...] = ()
    lengths: tuple[Annotated[int, Field(ge=0, le=2**31)], ...] = ()
    anomalies: Annotated[tuple[Anomaly, ...], Field(max_length=MAX_ANOMALIES)] = ()


Facts = TypeVar("Facts", bound=Section)


def encode_task(task: Task) -> bytes:
    """Return a task as the bytes that a site is sent."""
    steering = task.steering.items()
    proximal = {n: None if s.proximal is None else float(s.proximal) for n, s in steering}
    corrections = {n: s.correction for n, s in steering if s.correction is not None}
    facts: dict[str, object] = {"kind": task.kind, "round": task.round, "beta": task.beta}
    turn = None if task.turn == Turn() else task.turn._asdict()
    if task.kind in ("score", "demonstrate", "imitate"):
        facts |= {"player": task.player, "fresh": task.fresh, "exploration": task.exploration}
    facts |= {"proximal": proximal, "settings": task.settings, "turn": turn, "step": task.step}
    facts["generation"] = task.generation
    checked = _TaskFacts.model_validate(facts)
    return _encode(
        checked, task, prefixed("corrections", corrections) | prefixed("anchor", task.anchor)
    )


def decode_task(body: bytes, client: int, spaces: Spaces, sizes: dict[str, int]) -> Task:
    """Return the task in `body`, or raise Malformed if it does not fit this site.

    The site's number, its spaces and its networks' sizes are its own, never the sender's.
    """
    facts, arrays = _decode(body, _TaskFacts)
    if facts.kind == "sum":
        task = Task("sum", facts.round, client, pinned=True, step=facts.step)
        return replace(task, parcels=_parcels(arrays), generation=facts.generation)
    weights = under("weights", arrays)
    corrections = under("corrections", arrays)
    anchor = under("anchor", arrays)
    turn = Turn(**dict(facts.turn or {}))
    needed = ["actor"] if facts.kind != "train" else facts.proximal if turn.number else NETWORKS
    networks = [
        (n, a) for part in (weights, corrections, anchor) for n, a in part.items() if n in sizes
    ]
    statistics = _statistics(arrays)
    actions = _actions(arrays)
    if (
        not weights.keys() >= set(needed)
        or anchor.keys() not in (set(), set(NETWORKS))
        or turn.number >= turn.total
        or (turn.number and facts.kind not in ("train", "imitate"))
        or not _suits_a_start(facts, weights, actions, spaces)
        or any(array.shape != (sizes[name],) for name, array in networks)
        or statistics is None
        or _shapes(statistics) != _shapes(Statistics.empty(spaces.observation_size))
    ):
        raise Malformed("its arrays do not fit the networks")
    if not all(array.dtype.kind in "fiu" and np.isfinite(array).all() for array in arrays.values()):
        raise Malformed("its arrays are not finite")
    steering: dict[str, Steering] = {
        name: Steering(proximal, corrections.get(name)) for name, proximal in facts.proximal.items()
    }
    task = Task(facts.kind, facts.round, client, spaces, weights, statistics, steering, facts.beta)
    last = turn.last and list(steering) != ["critic"]  # which is the first of two stages
    task = replace(task, player=facts.player or "policy", fresh=facts.fresh, step=facts.step)
    task = replace(task, exploration=facts.exploration, actions=actions)
    return replace(task, last=last, settings=facts.settings, turn=turn, anchor=anchor)


def encode_outcome(outcome: Outcome) -> bytes:
    """Return all that leaves a site of a task's outcome."""
    if isinstance(outcome, Failure):
        return _encode(
            _ReportFacts(failed=True, forgot=outcome.code == FailureCode.FORGOT), None, {}
        )
    if outcome.parcels:
        masked = Report(outcome.kind, outcome.round, outcome.client, parcels=outcome.parcels)
        return _encode(_ReportFacts(), masked, {})
    facts = _ReportFacts(
        steps=outcome.steps,
        metrics={name: float(outcome.metrics[name]) for name in METRICS if name in outcome.metrics},
        returns=outcome.returns,
        endings=outcome.endings,
        lengths=outcome.lengths,
        anomalies=outcome.anomalies,
    )
    return _encode(facts, outcome, {})


def is_sites_own(failure: Failure) -> bool:
    """Return whether the site reported `failure` itself, so that it need not be told of it."""
    return failure == _sites_failure(failure.client, failure.code == FailureCode.FORGOT)


def _sites_failure(client: int, forgot: bool) -> Failure:
    return Failure.forgot(client) if forgot else Failure(client, SITE_FAILED)


def decode_outcome(body: bytes, task: Task) -> Outcome:
    """Return the outcome in `body`, for the task's client and round, or raise Malformed."""
    facts, arrays = _decode(body, _ReportFacts)
    if facts.failed:
        return _sites_failure(task.client, facts.forgot)
    if task.step:
        return task.answer(parcels=_parcels(arrays))
    if not facts.metrics.keys() <= set(METRICS):
        raise Malformed("it holds an unknown metric")
    if any(each and len(each) != len(facts.returns) for each in (facts.endings, facts.lengths)):
        raise Malformed("its episodes' endings or lengths do not match their returns")
    metrics = {n: np.inf if abs(x) > LARGEST_METRIC else x for n, x in facts.metrics.items()}
    weights = under("weights", arrays)
    statistics = _statistics(arrays)
    report = task.answer(steps=facts.steps, weights=weights, statistics=statistics, metrics=metrics)
    returns = tuple(np.inf if abs(x) > LARGEST_METRIC else x for x in facts.returns)
    report = replace(report, returns=returns, endings=facts.endings, lengths=facts.lengths)
    return replace(report, anomalies=facts.anomalies, actions=_actions(arrays))


def most_task_bytes(spaces: Spaces, sizes: dict[str, int]) -> int:
    return ENVELOPE_BYTES + COPIES_IN_A_TASK * (4 * sum(sizes.values()) + _moment_bytes(spaces))


def most_report_bytes(task: Task) -> int:
    """Return the size of the largest report that could answer `task`."""
    if task.step:
        return ENVELOPE_BYTES + task.answer_bytes
    assert task.spaces
    weights = sum(task.weights[name].nbytes for name in task.steering)
    returns = RETURNS_BYTES if task.kind in ("evaluate", "score") else 0
    return ENVELOPE_BYTES + weights + returns + _moment_bytes(task.spaces)


def _moment_bytes(spaces: Spaces) -> int:
    return 16 * (spaces.observation_size + spaces.actions.outputs)


def _encode(facts: Section, message: Task | Report | None, arrays: Arrays) -> bytes:
    text = json.dumps(facts.model_dump(exclude_defaults=True))
    arrays = arrays | {"facts": np.frombuffer(text.encode(), np.uint8)}
    if message:
        arrays |= prefixed("weights", message.weights)
        arrays |= {f"parcels/{c}": np.frombuffer(p, np.uint8) for c, p in message.parcels.items()}
    if message and message.statistics:
        arrays |= prefixed("statistics", message.statistics.to_arrays())
    if message and message.actions:
        arrays |= prefixed("actions", message.actions.to_arrays())
    return safetensors.numpy.save({n: np.asarray(array, order="C") for n, array in arrays.items()})


def _decode(body: bytes, schema: type[Facts]) -> tuple[Facts, Arrays]:
    try:
        arrays = safetensors.numpy.load(body)
        return schema.model_validate_json(arrays.pop("facts").tobytes()), arrays
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise Malformed("it is cut short or damaged") from None


def _parcels(arrays: Arrays) -> Payloads:
    parcels = under("parcels", arrays)
    if not all(re.fullmatch("[0-9]{1,7}", client) for client in parcels):
        raise Malformed("its parcels are not named after sites")
    return {int(client): parcel.tobytes() for client, parcel in parcels.items()}


def _statistics(arrays: Arrays) -> Statistics | None:
    parts = _moments_under("statistics", arrays, Statistics.empty(1).to_arrays())
    return Statistics.from_arrays(parts) if parts else None


def _actions(arrays: Arrays) -> Moments | None:
    parts = _moments_under("actions", arrays, Moments.empty().to_arrays())
    return Moments.from_arrays(parts) if parts else None


def _moments_under(prefix: str, arrays: Arrays, example: Arrays) -> Arrays:
    parts = under(prefix, arrays)
    well_formed = parts.keys() == example.keys() and all(
        array.dtype == np.float64 and (array.ndim == 0 or not name.endswith("count"))
        for name, array in parts.items()
    )
    if parts and not well_formed:
        raise Malformed(f"its {prefix} are misshapen")
    return parts


def _suits_a_start(
    facts: _TaskFacts, weights: Arrays, actions: Moments | None, spaces: Spaces
) -> bool:
    if facts.kind not in ("demonstrate", "imitate"):
        return facts.kind == "score" or facts.player is None
    shape = (len(spaces.actions.choices) or spaces.actions.outputs,)
    if (len(facts.exploration),) != shape or facts.player not in ("controller", "policy"):
        return False
    return facts.kind == "demonstrate" or bool(
        facts.player == "controller"
        and actions
        and actions.mean.shape == actions.variance.shape == shape
        and "critic" in weights
    )


def _shapes(statistics: Statistics) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in statistics.to_arrays().items()}
