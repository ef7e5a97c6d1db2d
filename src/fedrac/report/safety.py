"""A policy's tallies, its limits and each client's decision, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedrac.report.verdicts import MOST_NAMED, Evaluation, names_of
from fedrac.store.evaluation import DEPLOY, KEEP, failures_in

MOST_TALLIES = 20  # that are put in words

Client = Mapping[str, Any]


def judged_on(evaluation: Evaluation) -> Evaluation:
    """Return the episodes that decide: any fresh ones, and otherwise the evaluation's own."""
    return evaluation.get("confirmed") or evaluation


def tallies_in_words(evaluation: Evaluation, most: int = MOST_NAMED) -> Iterator[str]:
    """Yield a sentence for each tally, which sets the policy's beside the controller's."""
    judged = judged_on(evaluation)
    tallies = judged.get("comparisons", {}).get("controller", {}).get("tallies", {})
    for name, tally in list(tallies.items())[:MOST_TALLIES]:
        words = f"{name:.80}: {tally['policy']:.3g} an episode, against {tally['controller']:.3g}."
        if tally["verdict"] in ("higher", "lower"):
            words += f" That is {tally['verdict']}, beyond luck."
        higher = [c for c in judged["clients"] if _tally(c, name).get("verdict") == "higher"]
        if higher:
            words += f" It is higher on {_some(higher, judged['clients'], most)}."
        yield words


def limits_in_words(evaluation: Evaluation, most: int = MOST_NAMED) -> Iterator[str]:
    """Yield a sentence for each limit: where it is broken, in either set of episodes."""
    both = evaluation, judged_on(evaluation)
    if "summed" in evaluation and evaluation.get("limits"):
        count = max(each.get("breaking_clients", 0) for each in both)
        yield f"By their own judgement, {count or 'none'} of the clients break a limit."
        return
    for name, limit in evaluation.get("limits", {}).items():
        bound = "the controller's" if limit == "controller" else f"{limit:g}"
        breaking = {
            client["id"]: client
            for each in both
            for client in each["clients"]
            if name in client.get("broken_limits", ())
        }
        clients = [client for _, client in sorted(breaking.items())]
        if clients:
            verb = "passes, or for cut episodes may pass," if evaluation.get("cut") else "passes"
            yield f"{name} {verb} {bound} on {_some(clients, evaluation['clients'], most)}."
        else:
            yield f"{name} stays within {bound} on every client."


def decisions_in(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return the "id", "name" and "decision" of each client that played, if any has a decision."""
    judged = judged_on(evaluation)
    if not any("decision" in client for client in judged["clients"]):
        return []
    failures = failures_in(judged) + failures_in(judged, held_out=True)
    failed = [entry | {"id": entry["client"]} for entry in failures]
    clients = sorted([*judged["clients"], *failed], key=lambda client: client["id"])
    return [{"decision": KEEP} | client for client in clients]


def decisions_in_words(evaluation: Evaluation, most: int = MOST_NAMED) -> Iterator[str]:
    """Yield which clients should deploy the policy, and which should keep the controller."""
    judged = judged_on(evaluation)
    if (count := judged.get("deploying_clients")) is not None:
        yield (
            f"By their own judgement, {count} of {len(judged['summed'])} clients should {DEPLOY}, "
            f"and the rest {KEEP}. A real site prints its own."
        )
    yield from choices_in_words(decisions_in(evaluation), most)
    yield from own_shields_in_words(judged["clients"], most)


def own_shields_in_words(clients: Sequence[Client], most: int = MOST_NAMED) -> Iterator[str]:
    """Yield which sites' scores rest on a bound or a guard that the run's own policy lacks."""
    if shielded := [client for client in clients if client.get("own_shield")]:
        yield (
            f"At {names_of(shielded, most)}, the policy ran under the site's own bound or guard. "
            "Deploy it there from the site's own file, and not from this run's."
        )


def choices_in_words(clients: Sequence[Client], most: int = MOST_NAMED) -> Iterator[str]:
    """Yield a sentence for each "decision" that any of the `clients` has."""
    for choice in (DEPLOY, KEEP):
        if chosen := [client for client in clients if client["decision"] == choice]:
            yield f"For {_some(chosen, clients, most)}: {choice}."


def _tally(client: Client, name: str) -> Mapping[str, Any]:
    return client.get("tallies", {}).get(name, {})


def _some(chosen: Sequence[Client], everyone: Sequence[Client], most: int) -> str:
    return "every client" if len(chosen) == len(everyone) > 1 else names_of(chosen, most)
