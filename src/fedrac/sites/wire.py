"""What each kind of task and report holds on the wire, and what is refused."""

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field

from fedrac.compression.codec import CheckedCodec
from fedrac.config import Config
from fedrac.config.base import Section
from fedrac.config.federation import Exchanges
from fedrac.config.safety import MOST_LIMITS
from fedrac.config.schema import MAX_EPISODES
from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.errors import BadInput
from fedrac.core.moments import Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import (
    MAX_ANOMALIES,
    Anomaly,
    Ending,
    Failure,
    FailureCode,
    Outcome,
    Packed,
    Report,
)
from fedrac.federation.start_tasks import Demonstrate, Imitate, ReadLog, StartTask, Trial
from fedrac.federation.tasks import (
    MOST_LOSS_VALUES,
    Calibrate,
    Diagnose,
    Evaluate,
    Player,
    PolicyTask,
    Score,
    Step,
    Sum,
    Task,
    Train,
)
from fedrac.learners.protocol import Exchange, Steering
from fedrac.learners.registry import learner_class
from fedrac.rollouts.trajectory import LEGAL_ACTIONS, sent_tallies
from fedrac.sites.messages import (
    arrays_of,
    decode_message,
    encode_message,
    moments_in,
    packed_in,
    payloads_in,
    statistics_in,
)
from fedrac.sites.protocol import Malformed

# Only these, the learner's own and the limited tallies leave a site. Even a name could hold data.
METRICS = (
    *("return", "episodes", "episode_length", "early_terminations", LEGAL_ACTIONS),
    *("kappa", "omega", "critic_error_local", "global_critic_error_local"),
    *(*Demonstrate.own_metrics, *Trial.own_metrics, *Imitate.own_metrics),
)
LARGEST_METRIC = 1e30  # so that no sum of them overflows
ENVELOPE_BYTES = 65_536
RETURNS_BYTES = (52 + 26 * MOST_LIMITS) * MAX_EPISODES  # as JSON, with endings, lengths and tallies
COPIES_IN_A_TASK = 64  # of the networks: room for a strategy's corrections, and for diagnostics
SITE_FAILED = "it failed at the site, whose own log says why"
POLICY_TASKS: dict[str, type[PolicyTask]] = {
    task.kind: task
    for task in (Calibrate, Demonstrate, ReadLog, Trial, Imitate, Train, Diagnose, Evaluate, Score)
}


class _Exchange(Section):
    number: Annotated[int, Field(ge=0)]
    total: Exchanges


class _TaskFacts(Section):
    kind: Literal[
        "calibrate",
        "demonstrate",
        "read",
        "trial",
        "imitate",
        "train",
        "diagnose",
        "evaluate",
        "score",
        "sum",
    ]
    round: Annotated[int, Field(ge=0, le=1_000_000)]
    hyperparameters: dict[str, float] = Field(default_factory=dict)
    proximal: dict[str, float | None]  # for each network to fit
    settings: dict[str, int | float] = Field(default_factory=dict)
    exchange: _Exchange | None = None
    averaged_once: tuple[str, ...] = ()
    private_parts: dict[str, list[str]] = Field(default_factory=dict)
    ends_round: bool = True
    state_version: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    player: Player = "policy"
    fresh: bool = False
    interleaved: bool = False
    exploration: tuple[Annotated[float, Field(ge=0)], ...] = ()
    step: Step | None = None
    generation: Annotated[int, Field(ge=0, le=1_000_000)] = 0


class _Episodes(Section):
    model_config = ConfigDict(allow_inf_nan=True)  # screening names a divergence

    returns: tuple[float, ...] = ()
    endings: tuple[Ending, ...] = ()
    lengths: tuple[Annotated[int, Field(ge=0, le=2**31)], ...] = ()
    tallies: dict[str, tuple[float, ...]] = Field(default_factory=dict)

    @classmethod
    def of(cls, report: Report, limited: Sequence[str]) -> Self:
        """Return the report's episodes, with only the `limited` tallies."""
        tallies = {name: report.tallies[name] for name in limited if name in report.tallies}
        return cls(
            returns=report.returns, endings=report.endings, lengths=report.lengths, tallies=tallies
        )

    def put_into(self, report: Report, limited: Sequence[str]) -> Report:
        """Return `report` with these episodes, or raise Malformed."""
        if not self.tallies.keys() <= set(limited):
            raise Malformed("it holds a tally that no limit names")
        optional = filter(None, [self.endings, self.lengths])
        if any(len(each) != len(self.returns) for each in (*optional, *self.tallies.values())):
            raise Malformed("its episodes' endings, lengths or tallies do not match their returns")
        return replace(
            report,
            returns=_summable(self.returns),
            endings=self.endings,
            lengths=self.lengths,
            tallies={name: _summable(counts) for name, counts in self.tallies.items()},
        )


def _summable(numbers: Sequence[float]) -> tuple[float, ...]:
    return tuple(np.inf if abs(number) > LARGEST_METRIC else number for number in numbers)


class _ReportFacts(_Episodes):
    failed: bool = False  # all that is said of an error
    forgot: bool = False
    steps: Annotated[int, Field(ge=0, le=2**31)] = 0
    metrics: dict[str, float] = Field(default_factory=dict)
    rival: _Episodes | None = None
    same_starts: bool = False
    own_shield: bool = False
    trial_steps: Annotated[int, Field(ge=0, le=2**31)] = 0
    anomalies: Annotated[tuple[Anomaly, ...], Field(max_length=MAX_ANOMALIES)] = ()


def encode_task(task: Task) -> bytes:
    """Return a task as the bytes that a site is sent."""
    facts = {name: value for name, value in vars(task).items() if name in _TaskFacts.model_fields}
    facts["kind"] = task.kind
    facts["exchange"] = None if task.exchange == Exchange() else task.exchange._asdict()
    facts["proximal"] = {
        name: None if steering.proximal is None else float(steering.proximal)
        for name, steering in task.steering.items()
    }
    arrays = arrays_of(task)
    for name, steering in task.steering.items():
        if steering.correction is not None:
            arrays[f"corrections/{name}"] = steering.correction
    if isinstance(task, Train):
        arrays |= prefixed("round_start_weights", task.round_start_weights)
        arrays |= prefixed("from_strategy", task.from_strategy)
    return encode_message(_TaskFacts.model_validate(facts), arrays)


def decode_task(body: bytes, client: int, spaces: Spaces, sizes: dict[str, int]) -> Task:
    """Return the task in `body`, or raise Malformed if it does not fit this site.

    The site's number, its spaces and its networks' sizes are its own, never the sender's.
    """
    facts, arrays = decode_message(body, _TaskFacts)
    if facts.kind == "sum":
        return Sum(facts.round, client, payloads_in(arrays), facts.generation)
    if not all(array.dtype.kind in "fiu" and np.isfinite(array).all() for array in arrays.values()):
        raise Malformed("its arrays are not finite")
    corrections = under("corrections", arrays)
    exchange = Exchange(**dict(facts.exchange or {}))
    received: dict[str, Any] = dict(facts) | {
        "client": client,
        "spaces": spaces,
        "weights": under("weights", arrays),
        "packed": packed_in(arrays),
        "statistics": statistics_in(arrays),
        "steering": {n: Steering(mu, corrections.get(n)) for n, mu in facts.proximal.items()},
        "exchange": exchange,
        "round_start_weights": under("round_start_weights", arrays),
        "from_strategy": under("from_strategy", arrays),
        "actions": moments_in("actions", arrays),
    }
    kind = POLICY_TASKS[facts.kind]
    task = kind(
        **{each.name: received[each.name] for each in fields(kind) if each.name in received}
    )
    if not (_fits_the_networks(task, sizes) and _suits_a_start(task)):
        raise Malformed("its arrays do not fit the networks")
    return task


def _fits_the_networks(task: PolicyTask, sizes: dict[str, int]) -> bool:
    """Return whether `task` brings the networks and statistics that it needs, in their sizes."""
    needed = {"actor", *task.steering}
    vectors = [*task.weights.items()]
    vectors += [(n, s.correction) for n, s in task.steering.items() if s.correction is not None]
    if isinstance(task, Train):
        if task.round_start_weights and task.round_start_weights.keys() != sizes.keys():
            return False
        needed = set(task.networks if task.exchange.number else sizes)
        vectors += task.round_start_weights.items()
    expected = Statistics.empty(task.spaces.observation_size)
    return (
        task.weights.keys() | task.packed.keys() >= needed
        and (isinstance(task, Train) or not task.packed)
        and task.steering.keys() <= sizes.keys()
        and task.exchange.number < task.exchange.total
        and all(vector.shape == (sizes[name],) for name, vector in vectors if name in sizes)
        and task.statistics is not None
        and _shapes(task.statistics) == _shapes(expected)
    )


def _suits_a_start(task: PolicyTask) -> bool:
    """Return False for a task of a controller's start that does not fit the actions."""
    if not isinstance(task, StartTask):
        return True
    shape = (len(task.spaces.actions.choices) or task.spaces.actions.outputs,)
    if (len(task.exploration),) != shape:
        return False
    if not isinstance(task, Imitate):
        return task.player in ("controller", "policy")
    has_actions = task.actions and task.actions.mean.shape == task.actions.variance.shape == shape
    return bool(has_actions)


def sent_metrics(config: Config) -> list[str]:
    """Return the names of all the metrics that may leave a site."""
    learners = chain.from_iterable(learner_class(config).metrics.values())
    return [*METRICS, *learners, *sent_tallies(config.safety.limited)]


def encode_outcome(outcome: Outcome, config: Config) -> bytes:
    """Return all that leaves a site of a task's outcome."""
    if isinstance(outcome, Failure):
        forgot = outcome.code == FailureCode.FORGOT
        return encode_message(_ReportFacts(failed=True, forgot=forgot), {})
    if outcome.payloads:
        masked = Report(outcome.kind, outcome.round, outcome.client, payloads=outcome.payloads)
        return encode_message(_ReportFacts(), arrays_of(masked))
    names = [name for name in sent_metrics(config) if name in outcome.metrics]
    limited = config.safety.limited
    facts = _ReportFacts(
        steps=outcome.steps,
        metrics={name: float(outcome.metrics[name]) for name in names},
        **dict(_Episodes.of(outcome, limited)),
        rival=_Episodes.of(outcome.rival, limited) if outcome.rival else None,
        same_starts=outcome.same_starts,
        own_shield=bool(outcome.returns and (config.site.max_correction or config.safety.guard)),
        trial_steps=outcome.trial_steps,
        anomalies=outcome.anomalies,
    )
    return encode_message(facts, arrays_of(outcome))


def is_sites_own(failure: Failure) -> bool:
    """Return whether the site reported `failure` itself, so that it need not be told of it."""
    return failure == _sites_failure(failure.client, failure.code == FailureCode.FORGOT)


def _sites_failure(client: int, forgot: bool) -> Failure:
    return Failure.forgot(client) if forgot else Failure(client, SITE_FAILED)


def decode_outcome(body: bytes, task: Task, config: Config) -> Outcome:
    """Return the outcome in `body`, for the task's client and round, or raise Malformed."""
    facts, arrays = decode_message(body, _ReportFacts)
    if facts.failed:
        return _sites_failure(task.client, facts.forgot)
    if task.step:
        return task.answer(payloads=payloads_in(arrays))
    if not facts.metrics.keys() <= set(sent_metrics(config)):
        raise Malformed("it holds an unknown metric")
    metrics = {n: np.inf if abs(x) > LARGEST_METRIC else x for n, x in facts.metrics.items()}
    packed = packed_in(arrays)
    changes = under("changes", arrays) | _unpacked_changes(packed, task, config)
    report = task.answer(steps=facts.steps, changes=changes, packed=packed, metrics=metrics)
    limited = config.safety.limited
    return replace(
        facts.put_into(report, limited),
        rival=facts.rival.put_into(task.answer(), limited) if facts.rival else None,
        same_starts=facts.same_starts,
        own_shield=facts.own_shield,
        trial_steps=facts.trial_steps,
        anomalies=facts.anomalies,
        statistics=statistics_in(arrays),
        actions=moments_in("actions", arrays),
        log_scales=moments_in("log_scales", arrays),
    )


def _unpacked_changes(packed: Packed, task: Task, config: Config) -> Arrays:
    if not packed:
        return {}
    is_asked = config.federation.compresses and packed.keys() <= set(task.networks)
    if not (is_asked and isinstance(task, Train)):
        raise Malformed("it holds compressed changes that were not asked for")
    codec = CheckedCodec(config)
    try:
        return {name: codec.decode(data, task.weights[name].size) for name, data in packed.items()}
    except BadInput:
        raise Malformed("its compressed changes are damaged") from None


def most_task_bytes(spaces: Spaces, sizes: dict[str, int]) -> int:
    networks = COPIES_IN_A_TASK * (4 * sum(sizes.values()) + _moment_bytes(spaces))
    return ENVELOPE_BYTES + networks + 4 * MOST_LOSS_VALUES


def most_report_bytes(task: Task) -> int:
    """Return the size of the largest report that could answer `task`."""
    if isinstance(task, Sum):
        return ENVELOPE_BYTES + task.answer_bytes
    if task.step or not isinstance(task, PolicyTask):
        return ENVELOPE_BYTES
    changes = sum(task.weights[name].nbytes for name in task.networks)
    returns = (1 + task.interleaved) * RETURNS_BYTES if isinstance(task, Evaluate | Score) else 0
    return ENVELOPE_BYTES + changes + returns + _moment_bytes(task.spaces)


def _moment_bytes(spaces: Spaces) -> int:
    return 16 * (spaces.observation_size + 2 * spaces.actions.outputs)


def _shapes(statistics: Statistics) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in statistics.to_arrays().items()}
