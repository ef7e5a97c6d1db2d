"""The folder that `fedrac personalise` writes."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.models.policy_file import POLICY_FILE
from fedrac.store.evaluation import Decision
from fedrac.store.folder import PERSONALISATION_FILE, RunFolder

FORMAT_VERSION = 1

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


class Choice(BaseModel):
    """One client's policy, and its returns on episodes that had no part in choosing it."""

    id: int
    name: str
    params: dict[str, Any]
    held_out: bool
    policy: Literal["own", "shared"]
    before: float | None = None  # None where its environment failed
    after: float | None = None
    interval: Interval | None = None  # 95%, of after − before
    episodes: dict[Literal["before", "after"], list[float]] = {}
    # With a controller, the chosen policy then takes turns with it:
    decision: Decision | None = None
    controller: float | None = None  # its return
    tallies: dict[str, dict[str, Any]] = {}
    broken_limits: list[str] = []


class Summary(BaseModel):
    """A personalisation's figures, over the clients that have both returns."""

    before: float
    after: float
    worst_before: float
    worst_after: float
    interval: Interval | None
    own: int  # how many clients, of all, have a policy of their own


class Personalisation(BaseModel):
    """The content of personalisation.json."""

    source: str
    identity: (
        str  # of the clients and their starting policies, which cannot change once it has begun
    )
    rounds: int
    evaluation: dict[str, Any]
    clients: list[Choice] = []  # those that are settled so far
    summary: Summary | None = None  # once all are


class PersonalFolder:
    """The paths of a personalisation's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / PERSONALISATION_FILE
        self.tuning = RunFolder(path / "fine-tuning")  # a run in mode "alone"
        self.chosen = self.tuning.path / "chosen.safetensors"  # a checkpoint of the kept policies
        self.report = path / "report.html"

    def policy(self, client: int) -> Path:
        return self.path / "clients" / str(client) / POLICY_FILE

    def holds_other_results(self) -> bool:
        """Return whether a first personalisation here would overwrite something."""
        is_run = RunFolder(self.path).holds_a_run() or self.tuning.holds_a_run()
        has_policies = any(self.path.glob(f"clients/*/{POLICY_FILE}"))
        return is_run or has_policies or self.report.exists() or self.chosen.exists()

    def read(self) -> Personalisation:
        return checked(self.manifest, read_json(self.manifest, FORMAT_VERSION), Personalisation)

    def read_finished(self) -> Personalisation:
        if not (record := self.read()).summary:
            raise BadInput(f"{self.path} is unfinished. Repeat the personalise command to go on.")
        return record

    def write(self, record: Personalisation, private: bool) -> None:
        write_json(self.manifest, record.model_dump(), FORMAT_VERSION, private)
