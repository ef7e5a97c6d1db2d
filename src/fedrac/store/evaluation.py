"""What evaluation.json must hold. It may hold more."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Index = Annotated[int, Field(ge=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Score(_Strict):
    id: Index
    params: dict[str, Any]
    score: float = Field(alias="return")


class Absence(_Strict):
    client: Index
    cause: str


class Evaluation(_Strict):
    round: Index
    mean_return: float | None  # None if every client failed
    worst_return: float | None
    clients: list[_Score]
    left_out: list[Absence] = Field(default_factory=list)

    @model_validator(mode="after")
    def _sums_up_its_clients(self) -> Self:
        if {self.mean_return is None, self.worst_return is None} != {not self.clients}:
            raise ValueError("its returns do not match its clients")
        return self
