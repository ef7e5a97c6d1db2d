"""A study's verdicts as a LaTeX table, for a paper that loads booktabs."""

from collections.abc import Iterator, Sequence

from fedrac.report.drawing import for_latex
from fedrac.report.pages import MISSING, number
from fedrac.study.findings import ArmResults, Comparison, Panel, count_verdicts
from fedrac.study.folder import Manifest
from fedrac.study.spec import MEASURES
from fedrac.study.statistics import Interval

FORMAT_VERSION = 1
HEADS = ("Arm", "Seeds", "Mean", "Against", "Difference", "Verdict")


def to_latex(manifest: Manifest, panels: Sequence[Panel]) -> str:
    """Return a table with a row for each arm, in blocks by population and measure."""
    lines = [
        f"% fedrac table, format version {FORMAT_VERSION}.",
        r"% It needs \usepackage{booktabs}, and for some math in labels amsmath and amssymb.",
        "% Means have plain 95% intervals. Those of the paired differences hold together at 95%,",
        f"% by Bonferroni's correction over {count_verdicts(manifest)} verdicts.",
        r"\begin{tabular}{lrrlrl}",
        r"\toprule",
        _row(*HEADS),
        *(
            line
            for panel in panels
            for measure in manifest.reporting.judged
            for line in _block(panel, measure, manifest.reporting.margin)
        ),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _block(panel: Panel, measure: str, margin: float | None) -> Iterator[str]:
    title = f"{for_latex(panel.title)}: {MEASURES[measure].lower()}"
    if margin:
        title += f", with a margin of ${margin:g}$"
    yield r"\midrule"
    yield _row(rf"\multicolumn{{{len(HEADS)}}}{{l}}{{\emph{{{title}}}}}")
    pairs = {pair.outcome: pair for pair in panel.comparisons}
    for outcome in panel.outcomes:
        yield _row(*_own(outcome, measure), *_against(pair := pairs.get(outcome), measure))
        if pair and pair.caveat:
            note = rf"\footnotesize Caveat: {for_latex(pair.caveat)}"
            yield _row("", rf"\multicolumn{{{len(HEADS) - 1}}}{{p{{28em}}}}{{{note}}}")


def _own(outcome: ArmResults, measure: str) -> list[str]:
    mean = outcome.interval(measure)
    planned = len(outcome.results)
    seeds = f"{mean.seeds} of {planned}" if mean.seeds < planned else str(planned)
    return [for_latex(outcome.name), seeds, _interval(mean)]


def _against(pair: Comparison | None, measure: str) -> list[str]:
    if pair is None:
        return ["", "", ""]
    difference = pair.differences[measure]
    against = for_latex(pair.against)
    if difference.seeds < len(pair.outcome.results):
        against += f", on {difference.seeds} of the seeds"
    return [against, _interval(difference, signed=True), pair.judgements[measure].conclusion]


def _interval(interval: Interval, signed: bool = False) -> str:
    mean, low, high = (_number(value, signed) for value in interval[:3])
    return f"{mean} [{low}, {high}]" if interval.bounded else mean


def _number(value: float, signed: bool) -> str:
    if (text := number(value, signed)) == MISSING:
        return "--"
    digits, _, power = text.replace("−", "-").replace(",", "{,}").partition("e")
    return rf"${digits} \cdot 10^{{{int(power)}}}$" if power else f"${digits}$"


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
