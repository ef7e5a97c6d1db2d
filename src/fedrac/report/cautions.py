"""What whoever exports a policy should know before deploying it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrac.models.policy import Policy
from fedrac.report.safety import decisions_in, limits_in_words, own_shields_in_words
from fedrac.report.verdicts import (
    MOST_NAMED,
    Evaluation,
    failures_in_words,
    final_findings,
    names_of,
)
from fedrac.runs.trained import evaluation_of, find_client
from fedrac.store.evaluation import KEEP
from fedrac.store.folder import RunFolder
from fedrac.store.personal import PersonalFolder


def cautions_for(
    policy: Policy, path: Path, client: str | None, best: bool, last: bool
) -> Iterator[str]:
    """Yield each reason for care. The arguments after `policy` are those that chose it."""
    if policy.guard:
        yield (
            f"It was trained under the guard {policy.guard}, which no export holds. Where that is "
            "true, take the controller's action: the policy has learned nothing there."
        )
    if (personal := PersonalFolder(path)).manifest.is_file() and client is not None:
        choices = [choice.model_dump() for choice in personal.read_finished().clients]
        yield from _kept(choices, find_client(personal.tuning, client))
    elif evaluation := evaluation_of(path, best, last):
        number = None if client is None else find_client(RunFolder(path), client)
        yield from cautions_before_deploying(evaluation, number)


def cautions_before_deploying(evaluation: Evaluation, client: int | None = None) -> Iterator[str]:
    """Yield the policy's failures, a verdict that is no win, and who should keep the controller."""
    if failures := failures_in_words(evaluation):
        yield failures
    for finding in final_findings(evaluation):
        if finding.reference == "controller" and finding.verdict != "wins":
            yield " ".join([f"{finding.claim}: {finding.figures}", *finding.exceptions])
    if any(each.get("breaking_clients") for each in (evaluation, evaluation.get("confirmed", {}))):
        yield " ".join(limits_in_words(evaluation))
    yield from _kept(decisions_in(evaluation), client)
    yield from own_shields_in_words([c for c in evaluation["clients"] if client in (None, c["id"])])


def _kept(clients: Sequence[Mapping[str, Any]], client: int | None) -> Iterator[str]:
    kept = [each for each in clients if each["decision"] == KEEP and client in (None, each["id"])]
    if kept:
        yield f"For {names_of(kept, MOST_NAMED)}, the decision is to {KEEP}."
