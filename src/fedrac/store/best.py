"""The policy of a run's best evaluation, and the rule that stops a run which no longer beats it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fedrac.config import Config
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.federation.server.modes import mode_of
from fedrac.federation.state import State
from fedrac.models.policy import save_policy
from fedrac.store.checkpoint import save_checkpoint
from fedrac.store.evaluation import BestEvaluation
from fedrac.store.folder import EVALUATION_FORMAT_VERSION, RunFolder, policy_in

Evaluation = dict[str, Any]


def write_best(folder: RunFolder, config: Config, state: State, evaluation: Evaluation) -> None:
    """The evaluation comes last. If a kill comes first, the resumed run writes all three again."""
    if mode_of(config).has_policy:
        save_policy(policy_in(config, state), folder.best_policy)
    to_act = replace(state, memory={}, optimizer={}, history={}, witnesses={})
    save_checkpoint(to_act, folder.best_checkpoint)
    write_best_evaluation(folder, evaluation)


def write_best_evaluation(folder: RunFolder, evaluation: Evaluation) -> None:
    write_json(folder.best_evaluation, evaluation, EVALUATION_FORMAT_VERSION)


def read_best_evaluation(folder: RunFolder) -> Evaluation | None:
    if not folder.best_evaluation.is_file():
        return None
    evaluation = read_json(folder.best_evaluation, EVALUATION_FORMAT_VERSION)
    checked(folder.best_evaluation, evaluation, BestEvaluation)
    return evaluation


def kept_state(folder: RunFolder, config: Config, last: bool = False) -> State:
    """The state that a user takes away: the best one, or the last if there is no other."""
    has_best = folder.best_checkpoint.is_file() and not last
    return folder.read_state(config, folder.best_checkpoint if has_best else None)


def read_best_state(folder: RunFolder, config: Config) -> State:
    require_best(folder)
    return folder.read_state(config, folder.best_checkpoint)


def require_best(folder: RunFolder) -> None:
    if not folder.best_checkpoint.is_file():
        raise BadInput(
            f"{folder.path} has no best policy: it has not been evaluated while it trained, it is "
            "differentially private, or an earlier fedrac trained it. "
            "Leave --best out, for the last policy."
        )


def improves(
    evaluation: Evaluation, best: Evaluation | None, revoked: Collection[int] = ()
) -> bool:
    """Only clients that train count, and only those in both: a missing one is no improvement.

    A best that can no longer be compared gives way, or it would stand for good.
    """
    if summed := evaluation.get("summed"):  # two means compare only if of the same clients
        if best is None or set(summed) > set(best["summed"]):
            return True
        if set(best["summed"]).difference(summed).intersection(revoked):
            return True
        return bool(summed == best["summed"] and evaluation["mean_return"] > best["mean_return"])
    new = _trained_returns(evaluation)
    old = _trained_returns(best) if best else {}
    if old.keys().isdisjoint(new):
        return bool(new)
    return sum(new[client] - old[client] for client in new if client in old) > 0


def stops_early(config: Config, rounds_done: int, best: Evaluation | None) -> bool:
    """Whether `evaluation.patience` evaluations have gone by since the best one."""
    every, patience = config.evaluation.every, config.evaluation.patience
    if not (every and patience and best) or rounds_done >= config.federation.rounds:
        return False
    return rounds_done // every - best["round"] // every >= patience


def _trained_returns(evaluation: Evaluation) -> dict[int, float]:
    return {c["id"]: c["return"] for c in evaluation["clients"] if not c.get("held_out")}
