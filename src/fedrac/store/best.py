"""The policy of a run's best evaluation: choose it, keep it, and hand it over when the run ends."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrac.config import Config
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic
from fedrac.federation.server.modes import mode_of
from fedrac.federation.state import Lateness, State
from fedrac.models.policy_file import save_policy
from fedrac.store.checkpoint import save_checkpoint
from fedrac.store.evaluation import BestEvaluation, failures_in
from fedrac.store.folder import (
    EVALUATION_FORMAT_VERSION,
    RunFolder,
    has_client_policies,
    policy_in,
)

Evaluation = dict[str, Any]


def write_best(folder: RunFolder, config: Config, state: State, evaluation: Evaluation) -> None:
    """Store a new best policy. Its evaluation comes last, so that a resume mends any kill."""
    if mode_of(config).has_policy and not has_client_policies(config, state):
        save_policy(policy_in(config, state), folder.best_policy)
    to_act = replace(state, memory={}, optimizer={}, history={}, recent_moments={})
    to_act = replace(to_act, held_weights={}, lateness=Lateness(slow=state.lateness.slow))
    save_checkpoint(to_act, folder.best_checkpoint, folder.is_private)
    write_best_evaluation(folder, evaluation)


def write_best_evaluation(folder: RunFolder, evaluation: Evaluation) -> None:
    write_json(folder.best_evaluation, evaluation, EVALUATION_FORMAT_VERSION, folder.is_private)


def read_best_evaluation(folder: RunFolder) -> Evaluation | None:
    """Return the content of best.json, or None if the run has no best policy."""
    if not folder.best_evaluation.is_file():
        return None
    evaluation = read_json(folder.best_evaluation, EVALUATION_FORMAT_VERSION)
    checked(folder.best_evaluation, evaluation, BestEvaluation)
    return evaluation


def hand_over(folder: RunFolder, config: Config, last: State) -> None:
    """Make the best policy the folder's policy, and keep the last one beside it."""
    has_policy = mode_of(config).has_policy and not last.has_private_parts
    if not (has_policy and folder.best_checkpoint.is_file()):
        return
    best = policy_in(config, folder.read_state(config, folder.best_checkpoint))
    if has_client_policies(config, last):
        save_policy(best, folder.shared_policy)
        return
    save_policy(policy_in(config, last), folder.last_policy)
    save_policy(best, folder.best_policy)
    write_atomic(folder.policy, folder.best_policy.read_bytes())


def kept_checkpoint(folder: RunFolder, last: bool = False) -> Path:
    """Return the checkpoint of the policy that a user takes away: the best, or else the last."""
    return folder.best_checkpoint if folder.keeps_best() and not last else folder.checkpoint


def kept_state(folder: RunFolder, config: Config, last: bool = False) -> State:
    return folder.read_state(config, kept_checkpoint(folder, last))


def kept_evaluation(folder: RunFolder, rounds_done: int, last: bool = False) -> Evaluation | None:
    """Return the evaluation of the policy that a user takes away, or None if it has had none."""
    if folder.keeps_best() and not last:
        return read_best_evaluation(folder)
    latest = folder.read_evaluation()
    return latest if latest and latest["round"] == rounds_done else None


def chosen_checkpoint(folder: RunFolder, best: bool, last: bool) -> Path:
    """Return the checkpoint that the options --best and --last ask for."""
    if best and last:
        raise BadInput("Give --best or --last, not both.")
    if best and not folder.best_checkpoint.is_file():
        raise BadInput(
            f"{folder.path} has no best policy: it has not been evaluated while it trained, it is "
            "differentially private, or an earlier fedrac trained it. "
            "Leave --best out, for the last policy."
        )
    return folder.best_checkpoint if best else kept_checkpoint(folder, last)


def starting_checkpoint(start_from: str) -> Path:
    """Return the checkpoint that `start_from` means: a folder's kept one, or the file itself."""
    path = Path(start_from)
    return kept_checkpoint(RunFolder(path)) if path.is_dir() else path


def improves(
    evaluation: Evaluation, best: Evaluation | None, revoked: Collection[int] = ()
) -> bool:
    """Return whether `evaluation` beats the best so far, on the clients that train.

    The policy that fails on fewer clients wins, then one that breaks a limit on at most half as
    many, and then the higher return. Only the clients in both evaluations count, since a missing
    one is no improvement. A best that can no longer be compared gives way, or it would stand for
    good.
    """
    if evaluation["mean_return"] is None:
        return False
    if best is None or best.get("limits") != evaluation.get("limits"):
        return True
    failed = {failure["client"] for failure in failures_in(evaluation)}
    tried = failed.union(_scored_clients(evaluation))
    failed_before = {failure["client"] for failure in failures_in(best)} & tried
    if len(failed) != len(failed_before):
        return len(failed) < len(failed_before)
    if summed := evaluation.get("summed"):  # two means compare only if of the same clients
        missing = set(best["summed"]).difference(summed)
        if set(summed) > set(best["summed"]) or missing.intersection(revoked):
            return True
        counts = (each.get("breaking_clients", 0) for each in (evaluation, best))
        gain = evaluation["mean_return"] - best["mean_return"]
        return summed == best["summed"] and _is_better(gain, *counts)
    new = _trained_entries(evaluation)
    old = _trained_entries(best)
    if not (both := [client for client in new if client in old]):
        return True
    counts = (sum(bool(each[c].get("broken_limits")) for c in both) for each in (new, old))
    return _is_better(sum(new[c]["return"] - old[c]["return"] for c in both), *counts)


def _is_better(gain: float, breaking: int, breaking_before: int) -> bool:
    """Return whether a policy with this `gain` in return is better, given who breaks a limit.

    Where both break limits, a few clients more or fewer may well be luck.
    """
    fewer, more = sorted([breaking, breaking_before])
    return breaking == fewer if more and 2 * fewer <= more else gain > 0


def is_answered(evaluation: Evaluation, best: Evaluation) -> bool:
    """Return whether enough clients answered `evaluation` for it to rival the best."""
    if failures_in(evaluation):
        return True
    if "summed" in best:
        return bool(evaluation.get("summed") == best["summed"])
    return len(evaluation["clients"]) >= max(1, len(evaluation.get("left_out", ())))


def stops_early(config: Config, rounds_done: int, best: Evaluation | None) -> bool:
    """Return whether the evaluations so far end the run."""
    return reaches_target(config, best) or is_out_of_patience(config, rounds_done, best)


def reaches_target(config: Config, evaluation: Evaluation | None) -> bool:
    """Return whether whole episodes earned `evaluation.target`, on every client and limit."""
    target = config.evaluation.target
    if target is None or not evaluation or evaluation["mean_return"] is None:
        return False
    is_cut = evaluation.get("cut") and "cut-episodes" not in config.population.allow
    is_flawed = is_cut or evaluation.get("left_out") or evaluation.get("breaking_clients")
    return evaluation["mean_return"] >= target and not is_flawed


def is_out_of_patience(config: Config, rounds_done: int, best: Evaluation | None) -> bool:
    """Return whether `evaluation.patience` answered evaluations have passed since the best one."""
    every = config.evaluation.every
    patience = config.evaluation.patience
    if not (every and patience and best) or rounds_done >= config.federation.rounds:
        return False
    unanswered = sum(number <= rounds_done for number in best.get("unanswered", ()))
    return rounds_done // every - best["round"] // every - unanswered >= patience


def _scored_clients(evaluation: Evaluation) -> list[int]:
    return evaluation.get("summed") or list(_trained_entries(evaluation))


def _trained_entries(evaluation: Evaluation) -> dict[int, Evaluation]:
    return {each["id"]: each for each in evaluation["clients"] if not each.get("held_out")}
