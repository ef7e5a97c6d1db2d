"""What a run shows and what its privacy covers, in words for the terminal and the report."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedrac.config import Config
from fedrac.config.schema import MAX_EPISODES
from fedrac.federation.server.records import Record
from fedrac.report.pages import number
from fedrac.store.evaluation import failures_in

MOST_NAMED = 8
REFERENCES = {
    "controller": "your controller",
    "untrained": "the untrained policy",
    "random": "a random policy",
}
CLAIMS = {
    "wins": "Beats {}",
    "loses": "Loses to {}",
    "ties": "Ties with {}",
    "cannot tell": "Cannot tell whether it beats {}",
}
EXCEPTIONS = {
    "loses": "It loses on",
    "behind": "It is behind, perhaps by luck, on",
    "ties": "It ties on",
    "ahead": "It is ahead, but perhaps by luck, on",
}

Evaluation = Mapping[str, Any]


class Finding(NamedTuple):
    """The policy's verdict against one reference, in words."""

    reference: str
    verdict: str
    claim: str
    figures: str
    exceptions: list[str]  # any doubts, and the clients on which the policy does not win


def findings(
    evaluation: Evaluation, held_out: bool = False, most: int = MOST_NAMED
) -> list[Finding]:
    """Return a finding for each reference, on the clients that train or on the held-out ones.

    Each names up to `most` clients on which the policy does not win.
    """
    group = evaluation.get("held_out", {}) if held_out else evaluation
    clients = [c for c in evaluation["clients"] if c.get("held_out", False) == held_out]
    return [
        Finding(
            name,
            comparison["verdict"],
            _claim(comparison).format(title),
            _figures(comparison, group["references"][name], len(clients)),
            [*_doubts(comparison), *_exceptions(clients, name, most, comparison)],
        )
        for name, title in REFERENCES.items()
        if (comparison := group.get("comparisons", {}).get(name))
    ]


def final_findings(evaluation: Evaluation, most: int = MOST_NAMED) -> list[Finding]:
    """Return the findings, with the controller's taken from any fresh episodes.

    The episodes that chose the best policy flatter it. A doubt there still stands, and so does a
    loss, unless the two had to take turns for a fair comparison.
    """
    chosen = findings(evaluation, most=most)
    if "confirmed" not in evaluation:
        return chosen
    fresh = {each.reference: each for each in findings(evaluation["confirmed"], most=most)}
    is_fair = not evaluation["confirmed"].get("interleaved")
    doubted = [
        name
        for name, comparison in evaluation["comparisons"].items()
        if comparison.get("doubts") or (is_fair and comparison["verdict"] == "loses")
    ]
    return [
        each
        if each.reference in doubted or each.reference not in fresh
        else fresh[each.reference]._replace(
            claim=f"{fresh[each.reference].claim}, on fresh episodes"
        )
        for each in chosen
    ]


def leading(found: Sequence[Finding]) -> list[Finding]:
    """Return the one finding that matters: the controller's, or else the least flattering."""
    worst_first = ["loses", "cannot tell", "ties", "wins"]
    ranked = sorted(
        found, key=lambda f: (f.reference != "controller", worst_first.index(f.verdict))
    )
    return ranked[:1]


def failures_in_words(evaluation: Evaluation, most: int = MOST_NAMED) -> str:
    """Name the clients on which the policy failed, with the first cause. Empty if it never did."""
    failed = {
        entry["client"]: entry
        for each in (evaluation, evaluation.get("confirmed", {}))
        for entry in failures_in(each) + failures_in(each, held_out=True)
    }
    if not failed:
        return ""
    clients = [entry | {"id": client} for client, entry in sorted(failed.items())]
    return f"The policy fails on {names_of(clients, most)}: {clients[0]['cause']}"


def cuts_in_words(evaluation: Evaluation) -> str:
    """Say how many episodes evaluation.max_steps cut short. Empty if it cut none."""
    if not (share := evaluation.get("cut")):
        return ""
    return (
        f"{share:.0%} of the episodes were cut short, so these are not whole returns. "
        "Raise evaluation.max_steps."
    )


def best_in_words(best: Evaluation) -> str:
    """Say which policy is the best, and what it scored on fresh episodes."""
    when = f"Round {best['round']:,}" if best["round"] else "The one before round 1"
    chosen = f"{when}, which scored {number(best['mean_return'])}"
    confirmed = best.get("confirmed", {}).get("mean_return")
    if confirmed is None:
        return f"{chosen}. That is not confirmed on fresh episodes."
    if confirmed == best["mean_return"]:
        return f"{chosen}, and exactly that again: other seeds may well give the same episodes."
    return f"{chosen}, and {number(confirmed)} on fresh episodes."


def name_of(client: Mapping[str, Any]) -> str:
    """Return a client's name on one line, with nothing that a terminal would obey."""
    name = client.get("name") or f"client {client['id']}"
    return "".join(letter if letter.isprintable() else " " for letter in name[:80])


def in_order(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return the clients with the lowest return first, or by number if a ranking would be luck."""
    key = "return" if evaluation.get("clients_differ") else "id"
    return sorted(evaluation["clients"], key=lambda client: client[key])


def why_unranked(evaluation: Evaluation) -> str:
    """Say why the clients are not ranked. It is empty if they are, or if there is only one."""
    differ = evaluation.get("clients_differ")
    if differ or len(evaluation["clients"]) < 2:
        return ""
    if differ is None:
        return "There is no telling the clients' differences from luck, so they are not ranked."
    return "The clients differ no more than luck would make them, so they are not ranked."


def _claim(comparison: Mapping[str, Any]) -> str:
    if "limits" in comparison.get("doubts", ()) and comparison["verdict"] != "loses":
        return "Breaks a limit, so it does not beat {}"
    return CLAIMS[comparison["verdict"]]


def _figures(comparison: Mapping[str, Any], reference: float, clients: int) -> str:
    gap = comparison["difference"]
    interval = comparison["interval"]
    scores = f"{number(reference + gap)} against {number(reference)}"
    if comparison["clients"] < clients:
        scores += f" on {comparison['clients']:,} of {clients:,} clients"
    if interval is None:
        return f"{scores}, but from too few episodes. Raise evaluation.episodes."
    low, high = (number(end, signed=True) for end in interval)
    kind = "interval" if comparison.get("paired", True) else "unpaired interval"
    figures = f"{scores}, a difference of {number(gap, signed=True)} (95% {kind} {low} to {high})."
    if not (more := comparison.get("more_episodes")):
        return figures
    count = f"{'over' if more >= MAX_EPISODES else 'about'} {more:,}"
    return f"{figures} To show a gap of that size, raise evaluation.episodes by {count}."


def _doubts(comparison: Mapping[str, Any]) -> Iterator[str]:
    doubts = comparison.get("doubts", ())
    if "failures" in doubts:
        yield "It fails on some clients, which those returns leave out."
    if comparison["verdict"] == "loses":
        return
    if "early-endings" in doubts:
        shares = comparison["early_endings"]
        lengths = comparison["episode_lengths"]
        yield (
            f"It ends {shares[0]:.0%} of its episodes early, and the controller {shares[1]:.0%}: "
            f"they last {lengths[0]:,.0f} steps against {lengths[1]:,.0f}. If ending early is the "
            'goal, set population.allow = ["early-endings"].'
        )
    if "cut-episodes" in doubts:
        yield (
            "Episodes were cut short at evaluation.max_steps. If they never end, set "
            'population.allow = ["cut-episodes"].'
        )


def _exceptions(
    clients: Sequence[Mapping[str, Any]], reference: str, most: int, comparison: Mapping[str, Any]
) -> Iterator[str]:
    for standing, words in EXCEPTIONS.items():
        found = [client for client in clients if _standing(client, reference) == standing]
        if reference != "controller" and standing != "loses":  # nobody would deploy that one
            continue
        if standing == "ahead" and comparison.get("doubts"):  # it is not luck that is in doubt
            continue
        if standing == "ahead" and comparison["verdict"] == "wins":
            # With one episode, no client could have done better.
            found = [client for client in found if client.get("stderr") is not None]
        if len(found) == len(clients) > 1:
            yield f"{words} every client."
        elif found:
            yield f"{words} {names_of(found, most)}."


def names_of(clients: Sequence[Mapping[str, Any]], most: int) -> str:
    """Return the first few clients' names, and how many more there are."""
    names = ", ".join(map(name_of, clients[:most]))
    return f"{names} and {len(clients) - most:,} more" if len(clients) > most else names


def _standing(client: Mapping[str, Any], reference: str) -> str | None:
    """Return a client's verdict or, where there is no telling, which way its episodes went."""
    if (verdict := client.get("verdicts", {}).get(reference)) != "cannot tell":
        return verdict
    gap = client["return"] - client["references"].get(reference, client["return"])
    return "ahead" if gap > 0 else "behind" if gap < 0 else "ties"


def privacy_in_words(config: Config, records: Iterable[Record]) -> list[str]:
    """Return what protected the run, as far as each round's own line bears it out."""
    if not config.privacy.name:
        return []
    rounds = [record for record in records if "clients" in record]  # a site's own lines have none
    if bare := sum(not _is_protected(config, record) for record in rounds):
        return [
            f"{config.privacy.name} is set, but {bare:,} of the {len(rounds):,} rounds ran without "
            "it, so it does not protect this run."
        ]
    if config.privacy.secure_aggregation:
        return _masking(rounds)
    covered = "policy.safetensors and its exports"
    if config.population.context:
        covered += " without a client's context"
    if config.start_from:
        covered += ", but not the run in start_from"
    return [
        f"{_spending(config, rounds)}, on whether a whole client took part.",
        f"That covers {covered}.",
        "It covers no other file, no score and no report, and the coordinator is trusted.",
    ]


def _masking(rounds: list[Record]) -> list[str]:
    lines = [
        "Secure aggregation: the coordinator saw only sums of changes, moments and metrics.",
        "Who took part is not hidden.",
    ]
    if ungrouped := sum("groups" not in record for record in rounds):
        lines.append(
            f"{ungrouped:,} of the {len(rounds):,} rounds were not summed in fixed groups, so a "
            "site's own moments and returns may follow from their sums."
        )
    if any(record.get("regrouped") for record in rounds):
        lines.append("A group went on without a revoked site, whose own numbers may follow.")
    return lines


def _is_protected(config: Config, record: Record) -> bool:
    return "privacy" in record and ("epsilon" in record) == bool(config.privacy.epsilon)


def _spending(config: Config, rounds: list[Record]) -> str:
    budget = f"{config.privacy.epsilon:g}, at δ = {config.privacy.delta:g}"
    if not rounds:  # the first scales have had their part
        return f"May spend ε = {budget}"
    spent = max(record["epsilon"] for record in rounds)
    return f"Spent ε = {math.ceil(1000 * spent) / 1000:g} of {budget}"
