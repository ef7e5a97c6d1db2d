"""What an evaluation shows, in plain words: the same for the terminal and for the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedrac.report.pages import number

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
    verdict: str
    claim: str
    figures: str
    exceptions: list[str]  # the clients on which the policy does not win


def findings(
    evaluation: Evaluation, held_out: bool = False, most: int = MOST_NAMED
) -> list[Finding]:
    """One for each reference, on the clients that train or on the others. It names `most`."""
    group = evaluation.get("held_out", {}) if held_out else evaluation
    clients = [c for c in evaluation["clients"] if c.get("held_out", False) == held_out]
    return [
        Finding(
            comparison["verdict"],
            CLAIMS[comparison["verdict"]].format(title),
            _figures(comparison, group["references"][name], len(clients)),
            list(_exceptions(clients, name, most, comparison["verdict"] == "wins")),
        )
        for name, title in REFERENCES.items()
        if (comparison := group.get("comparisons", {}).get(name))
    ]


def best_in_words(best: Evaluation) -> str:
    chosen = f"Round {best['round']:,}, which scored {number(best['mean_return'])}"
    confirmed = best.get("confirmed", {}).get("mean_return")
    if confirmed is None:
        return f"{chosen}. That is not confirmed on fresh episodes."
    if confirmed == best["mean_return"]:
        return f"{chosen}, and exactly that again: other seeds may well give the same episodes."
    return f"{chosen}, and {number(confirmed)} on fresh episodes."


def name_of(client: Mapping[str, Any]) -> str:
    """On one line, and with nothing that a terminal would obey."""
    name = client.get("name") or f"client {client['id']}"
    return "".join(letter if letter.isprintable() else " " for letter in name[:80])


def in_order(evaluation: Evaluation) -> list[dict[str, Any]]:
    """The lowest return first, but by number where a ranking would be one of luck."""
    key = "return" if evaluation.get("clients_differ") else "id"
    return sorted(evaluation["clients"], key=lambda client: client[key])


def why_unranked(evaluation: Evaluation) -> str:
    """Empty if the clients are ranked, or if there is only one."""
    differ = evaluation.get("clients_differ")
    if differ or len(evaluation["clients"]) < 2:
        return ""
    if differ is None:
        return "There is no telling the clients' differences from luck, so they are not ranked."
    return "The clients differ no more than luck would make them, so they are not ranked."


def _figures(comparison: Mapping[str, Any], reference: float, clients: int) -> str:
    gap, interval = comparison["difference"], comparison["interval"]
    scores = f"{number(reference + gap)} against {number(reference)}"
    if comparison["clients"] < clients:
        scores += f" on {comparison['clients']:,} of {clients:,} clients"
    if interval is None:
        return f"{scores}, but from too few episodes. Raise evaluation.episodes."
    low, high = (number(end, signed=True) for end in interval)
    return f"{scores}, a difference of {number(gap, signed=True)} (95% interval {low} to {high})."


def _exceptions(
    clients: Sequence[Mapping[str, Any]], reference: str, most: int, wins: bool
) -> Iterator[str]:
    for standing, words in EXCEPTIONS.items():
        found = [client for client in clients if _standing(client, reference) == standing]
        if wins and standing == "ahead":  # with one episode, no client could have done better
            found = [client for client in found if client.get("stderr") is not None]
        names = ", ".join(map(name_of, found[:most]))
        if len(found) == len(clients) > 1:
            yield f"{words} every client."
        elif found:
            yield f"{words} {names}{f' and {len(found) - most:,} more' * (len(found) > most)}."


def _standing(client: Mapping[str, Any], reference: str) -> str | None:
    """Its verdict or, where there is no telling, which way its episodes went."""
    if (verdict := client.get("verdicts", {}).get(reference)) != "cannot tell":
        return verdict
    gap = client["return"] - client["references"].get(reference, client["return"])
    return "ahead" if gap > 0 else "behind" if gap < 0 else "ties"
