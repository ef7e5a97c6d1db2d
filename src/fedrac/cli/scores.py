"""Scores and verdicts, as lines for a terminal."""

from collections.abc import Iterable, Iterator

from fedrac.config import Config
from fedrac.core.terminal import escape_controls, score
from fedrac.population.clients import show_params
from fedrac.report import safety, verdicts
from fedrac.report.pages import coverage_of, number
from fedrac.report.verdicts import Evaluation, Finding, privacy_in_words
from fedrac.store.best import is_out_of_patience, reaches_target, read_best_evaluation
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics
from fedrac.store.steps import read_steps, steps_in_words

SHOWN_CLIENTS = 10
SHOWN_DECISIONS = 40
HEADING = 14  # the width of the first column


def closing_lines(folder: RunFolder, config: Config) -> Iterator[str]:
    """Yield the summary of a run that has ended, about the policy that it hands over."""
    latest = folder.read_evaluation()
    best = read_best_evaluation(folder)
    assert latest
    evaluation = best if best and folder.keeps_best() else latest
    yield from _findings(verdicts.leading(verdicts.final_findings(evaluation)), "Verdict")
    yield from _safety(evaluation)
    yield from _returns(evaluation, coverage_of(evaluation))
    yield from _episodes(evaluation)
    yield from _held_out(evaluation, verdicts.leading(verdicts.findings(evaluation, held_out=True)))
    if best:
        yield _line("Best policy", verdicts.best_in_words(best))
    if evaluation["round"] != latest["round"] and latest["mean_return"] is not None:
        last = f"Round {latest['round']:,}, which scored {number(latest['mean_return'])}."
        failures = verdicts.failures_in_words(latest)
        yield _line("Last policy", f"{last} {failures or 'Take it with --last.'}")


def start_lines(folder: RunFolder, config: Config) -> Iterator[str]:
    """Yield how well the run's first policy imitated the controller, if it did."""
    if imitation := folder.read_imitation(config):
        yield _line("Start", imitation.in_words())
        if config.federation.rounds:
            yield _line("", imitation.exploration_in_words())
    if not config.federation.rounds:
        yield _line("Return", "Unknown, as the policy has not taken a step.")


def step_lines(folder: RunFolder, config: Config) -> Iterator[str]:
    if words := steps_in_words(config, read_steps(folder).values()):
        yield _line("Steps", words)


def stop_lines(folder: RunFolder, config: Config) -> Iterator[str]:
    """Yield why a run has ended before its last round, if it has."""
    done = max((record["round"] for record in read_metrics(folder.path)), default=0)
    if done >= config.federation.rounds:
        return
    settings = config.evaluation
    best = read_best_evaluation(folder)
    cure = f"To go on, raise it in {folder.config}"
    if reaches_target(config, best) or reaches_target(config, folder.read_evaluation()):
        cause = f"evaluation.target = {settings.target:g} was reached"
    elif is_out_of_patience(config, done, best):
        cause = f"evaluation.patience = {settings.patience} ran out"
    else:
        cause = "evaluation.max_minutes ran out"
        cure = f"Go on with: {folder.command('resume')}"
    yield _line("Stopped", f"After round {done:,}, as {cause}. {cure}")


def privacy_lines(folder: RunFolder, config: Config) -> Iterator[str]:
    yield from headed("Privacy", privacy_in_words(config, read_metrics(folder.path)))


def evaluation_lines(result: Evaluation) -> Iterator[str]:
    """Yield what `fedrac evaluate` prints."""
    trained = sum(not client["held_out"] for client in result["clients"])
    yield from _returns(result, coverage_of(result) or f"over {trained} clients")
    compared = result["comparisons"].get("controller", {}).get("tallies", {})
    for name, value in result.items():
        is_tally = isinstance(value, float) and not name.endswith("_return")
        if is_tally and name not in ("episode_length", "early_terminations", "cut", *compared):
            yield _line(name.capitalize(), f"{value:.3g} an episode")
    yield from _episodes(result)
    yield from _findings(verdicts.final_findings(result), "Verdict")
    yield from _safety(result)
    yield from _held_out(result, verdicts.findings(result, held_out=True))
    yield ""
    yield from _client_lines(result)


def _returns(evaluation: Evaluation, over: str) -> Iterator[str]:
    yield _line("Mean return", f"{score(evaluation['mean_return'])}  {over}")
    if evaluation["clients"]:
        worst = score(evaluation["worst_return"])
        yield _line("Worst client", f"{worst}  {coverage_of(evaluation)}")
    if failures := verdicts.failures_in_words(evaluation):
        yield _line("Failures", failures)
    if cuts := verdicts.cuts_in_words(evaluation):
        yield _line("Cut short", cuts)


def _safety(evaluation: Evaluation) -> Iterator[str]:
    yield from headed("Tallies", safety.tallies_in_words(evaluation))
    yield from headed("Limits", safety.limits_in_words(evaluation))
    yield from headed("Decision", safety.decisions_in_words(evaluation, SHOWN_DECISIONS))


def _episodes(evaluation: Evaluation) -> Iterator[str]:
    if length := evaluation.get("episode_length"):
        share = evaluation.get("early_terminations", 0)
        yield _line("Episodes", f"{length:,.0f} steps long, and {share:.0%} terminate early")


def _held_out(evaluation: Evaluation, findings: list[Finding]) -> Iterator[str]:
    if (apart := evaluation.get("held_out")) and apart["mean_return"] is not None:
        scores = f"mean {score(apart['mean_return'])}, worst {score(apart['worst_return'])}"
        yield _line("Held out", f"On clients that it never trained on: {scores}")
        yield from _findings(findings, "")


def _findings(findings: list[Finding], heading: str) -> Iterator[str]:
    for place, finding in enumerate(findings):
        yield _line("" if place else heading, f"{finding.claim}: {finding.figures}")
        yield from (_line("", f"  {exception}") for exception in finding.exceptions)


def _client_lines(result: Evaluation) -> Iterator[str]:
    order = "lowest first" if result["clients_differ"] else "by number"
    yield f"client     return     stderr  ({order})"
    for client in verdicts.in_order(result)[:SHOWN_CLIENTS]:
        error = "" if client["stderr"] is None else score(client["stderr"])
        about = show_params(client["params"]) + " (held out)" * client["held_out"]
        yield f"{client['id']:6} {score(client['return']):>10} {error:>10}  {about}".rstrip()
    for absent in result.get("left_out", [])[:SHOWN_CLIENTS]:
        yield f"{absent['client']:6} {'left out':>10}  {absent['cause']}"
    if reason := verdicts.why_unranked(result):
        yield reason


def headed(heading: str, sentences: Iterable[str]) -> Iterator[str]:
    """Yield a line for each sentence, with `heading` before the first."""
    for place, sentence in enumerate(sentences):
        yield _line("" if place else heading, escape_controls(sentence))


def _line(heading: str, text: str) -> str:
    return f"{heading:{HEADING - 1}} {text}".rstrip()
