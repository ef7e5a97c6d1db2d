"""What evaluation.json and best.json must hold. They may hold more."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedrac.config.schema import Reference

Index = Annotated[int, Field(ge=0)]
Two = Annotated[list[float], Field(min_length=2, max_length=2)]
Verdict = Literal["wins", "loses", "ties", "cannot tell"]
Doubt = Literal["failures", "limits", "early-endings", "cut-episodes"]
Decision = Literal["deploy the policy", "keep the controller"]

DEPLOY: Decision = "deploy the policy"
KEEP: Decision = "keep the controller"


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Compared(_Strict):
    episode_length: float | None = None
    early_terminations: float | None = None
    cut: float | None = None
    references: dict[Reference, float] = {}


class _Tally(_Strict):
    policy: float
    controller: float
    verdict: Literal["higher", "lower", "the same", "cannot tell"]
    interval: Two | None = None


class _Score(_Compared):
    id: Index
    params: dict[str, Any]
    score: float = Field(alias="return")
    name: str = ""
    held_out: bool = False
    stderr: float | None = None
    verdicts: dict[Reference, Verdict] = {}
    tallies: dict[str, _Tally] = {}  # beside the controller's
    broken_limits: list[str] = []
    decision: Decision | None = None


class Absence(_Strict):
    """A client that is left out of a round or an evaluation, and why."""

    client: Index
    cause: str
    name: str = ""
    absent: bool = False  # it did not answer. Any other client failed under the policy
    held_out: bool = False


class _Comparison(_Strict):
    verdict: Verdict
    difference: float
    interval: Two | None
    clients: Index
    paired: bool = True  # the two players had the same luck
    more_episodes: Index | None = None  # for each client and each player, to reach a verdict
    doubts: list[Doubt] = []  # what keeps the returns from deciding the verdict
    early_endings: Two | None = None  # the policy's share, and the reference's
    episode_lengths: Two | None = None
    tallies: dict[str, _Tally] = {}


class _Group(_Compared):
    mean_return: float | None  # None if every client failed
    worst_return: float | None
    comparisons: dict[Reference, _Comparison] = {}

    @model_validator(mode="after")
    def _compares_with_its_references(self) -> Self:
        if self.comparisons.keys() != self.references.keys():
            raise ValueError("its comparisons do not match its references")
        return self


class _Summary(_Group):
    clients: list[_Score]
    left_out: list[Absence] = Field(default_factory=list)
    held_out: _Group | None = None
    interleaved: bool = False  # the policy and the controller took turns
    summed: list[Index] = Field(default_factory=list)  # the clients in a masked sum
    limits: dict[str, float | Literal["controller"]] = Field(default_factory=dict)
    breaking_clients: Index = 0  # how many of those that train break a limit
    deploying_clients: Index | None = None  # under masks, where each has decided for itself

    @model_validator(mode="after")
    def _sums_up_its_clients(self) -> Self:
        has_none = all(client.held_out for client in self.clients)
        if not self.summed and {self.mean_return is None, self.worst_return is None} != {has_none}:
            raise ValueError("its returns do not match its clients")
        return self


class Evaluation(_Summary):
    round: Index


class BestEvaluation(Evaluation):
    confirmed: _Summary | None = None
    unanswered: list[Index] = Field(default_factory=list)  # later evaluations, by their rounds


def failures_in(evaluation: Mapping[str, Any], held_out: bool = False) -> list[dict[str, Any]]:
    """Return the clients on which the policy failed, of those that train or of the others."""
    return [
        entry
        for entry in evaluation.get("left_out", ())
        if not entry.get("absent") and entry.get("held_out", False) == held_out
    ]
