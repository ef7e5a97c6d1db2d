"""The report of one run, finished or not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedrac.config import Config
from fedrac.config.sources import to_table
from fedrac.core.errors import BadInput
from fedrac.core.terminal import duration
from fedrac.federation.server.records import Record
from fedrac.population.clients import client_name, show_params
from fedrac.report import run_figures as figures
from fedrac.report import verdicts
from fedrac.report.drawing import house_style, render
from fedrac.report.pages import check_page, coverage_of, fill, write_page
from fedrac.report.verdicts import privacy_in_words
from fedrac.store.best import read_best_evaluation, stops_early
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics
from fedrac.store.provenance import read_stages
from fedrac.store.site import as_a_runs, read_site_record
from fedrac.store.warnings import read_warnings

LISTED_CLIENTS = 200


@dataclass
class Absence:
    """How often a client was left out, and the latest cause."""

    rounds: list[int] = field(default_factory=list)
    evaluations: int = 0
    cause: str = ""


def write_run_report(path: Path) -> Path:
    """Write the report.html of the run in `path`, finished or not, and return its path."""
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise BadInput(f"{path} holds no run and no study. Give the folder that --out named.")
    config = folder.read_config()
    records = list(read_metrics(path))
    if is_site := read_site_record(path) is not None:
        records = list(as_a_runs(records))
    check_page(folder.report)
    latest = folder.read_evaluation()
    best = read_best_evaluation(folder)
    evaluation = best if best and folder.keeps_best() else latest
    clients = verdicts.in_order(evaluation) if evaluation else []
    rounds = records[-1]["round"] if records else 0
    levels = {"eval_return": evaluation.get("references", {})} if evaluation else {}
    with house_style():
        drawn = {
            "learning": figures.draw_charts(records, figures.LEARNING, 3.4, levels),
            "episodes": figures.draw_charts(records, figures.EPISODES, 2.7),
            "updates": figures.draw_charts(records, figures.UPDATES, 2.7),
            "diagnostics": figures.draw_charts(records, figures.DIAGNOSTICS, 2.7),
            "clients": figures.draw_clients(clients),
        }
        pictures = {name: figure and render(figure) for name, figure in drawn.items()}
    page = fill(
        "run.html",
        title=path.resolve().name,
        folder=folder,
        is_site=is_site,
        config=config,
        settings=to_table(config),
        rounds=rounds,
        best=best,
        latest=latest,
        warnings=read_warnings(folder),
        imitation=folder.read_imitation(config),
        stopped=stops_early(config, rounds, best),
        verdicts=verdicts,
        privacy=privacy_in_words(config, records),
        names=_names(folder, config),
        steps=records[-1].get("env_steps", 0) if records else 0,
        traffic=_total(records, "bytes_up", "bytes_down"),
        time=duration(_total(records, "seconds", "eval_seconds")),
        evaluation=evaluation,
        coverage=coverage_of(evaluation),
        stages=read_stages(path),
        clients=clients,
        absences=absences(records),
        listed=LISTED_CLIENTS,
        pictures=pictures,
        show_params=show_params,
    )
    write_page(folder.report, page, folder.is_private)
    return folder.report


def absences(records: Sequence[Record]) -> dict[int, Absence]:
    """Return each client's absences, with the most often absent client first."""
    found: dict[int, Absence] = {}
    for record in records:
        for entry in record.get("left_out") or ():
            absence = found.setdefault(entry["client"], Absence())
            absence.rounds.append(record["round"])
            absence.cause = entry["cause"]
        for entry in record.get("eval_left_out") or ():
            absence = found.setdefault(entry["client"], Absence())
            absence.evaluations += 1
            absence.cause = entry["cause"]
    return dict(sorted(found.items(), key=lambda pair: (-len(pair[1].rounds), pair[0])))


def _names(folder: RunFolder, config: Config) -> dict[int, str]:
    """Return the names that the user gave, also of the clients that no evaluation has scored."""
    if not (
        (config.population.name_column or config.population.names) and folder.clients.is_file()
    ):
        return {}
    clients = enumerate(folder.read_clients().clients)
    return {client: client_name(config.population, client, params) for client, params in clients}


def _total(records: Sequence[Record], *names: str) -> float:
    return sum(record.get(name) or 0 for record in records for name in names)
