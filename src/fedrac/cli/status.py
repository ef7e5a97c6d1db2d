"""A served run's sites, as a table for the terminal."""

from collections import Counter
from typing import Any

HEADINGS = ["site", "name", "state", "last heard", "task", "group", "not summed, because"]
UNITS = ((86_400, "d"), (3600, "h"), (60, "min"))


def status_text(status: dict[str, Any]) -> str:
    sites, now = status["sites"], status["time"]
    where = f"listening at {status['url']}" if status["running"] else "not running"
    done = f", with {status['round']} of {status['rounds']} rounds done" * bool(status["rounds"])
    counts = Counter(site["state"] for site in sites).most_common()
    rows = [HEADINGS, *(_row(site, now) for site in sites)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = list(map(_padded, columns))
    return "\n".join(
        [
            f"The coordinator is {where}{done}.",
            f"Sites: {', '.join(f'{count} {state}' for state, count in counts)}\n",
            *("  ".join(row).rstrip() for row in zip(*padded, strict=True)),
        ]
    )


def _padded(column: tuple[str, ...]) -> list[str]:
    width = max(map(len, column))
    return [cell.ljust(width) for cell in column]


def _row(site: dict[str, Any], now: float) -> list[str]:
    heard = f"{_span(now - site['last_heard'])} ago" if site["last_heard"] else "never"
    task = f"{site['task']}, for {_span(now - site['task_since'])}" if site["task"] else ""
    group = ",".join(map(str, site.get("group") or ()))
    reason = site.get("sits_out") or ""
    return [str(site["id"]), site["name"] or "", site["state"], heard, task, group, reason]


def _span(seconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in UNITS if seconds >= 2 * size), (1, "s"))
    return f"{max(0, seconds) // size:.0f} {unit}"
