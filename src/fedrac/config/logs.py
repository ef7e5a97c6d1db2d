"""The [logs] table: where each client's recorded steps are, and which column is which."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedrac.config.base import Code, Common, PathText, Section, Shared, names_a_class


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


Name = Annotated[str, Field(min_length=1, max_length=200)]
Names = Annotated[list[Name], Field(max_length=10_000), BeforeValidator(_listed)]


class Logs(Section):
    """[The steps that the clients have recorded](logs.md). A Minari dataset needs only `path`."""

    path: Common[PathText] = None
    """A CSV or Parquet file, or a Minari folder. `{name}` is a client's name, or its number."""
    observation: Common[Shared[Names]] = Field(default=[])
    """The columns, in the order of the flattened observation."""
    action: Common[Shared[Names]] = Field(default=[])
    """The columns of the action that was taken on that observation, in the environment's units."""
    reward: Common[Code] = None
    """That action's column, or `module:function` of (observation, action, next observation)."""
    episode: Common[Shared[Name | None]] = None
    """A column whose value is the same throughout an episode."""
    time: Common[Shared[Name | None]] = None
    """A column of times, by which the rows are sorted. A gap in it ends an episode."""
    terminated: Shared[Name | None] = None
    """A column that is true where the step ended its episode for good, as a fault does."""
    steps: Shared[Annotated[int, Field(ge=100, le=10_000_000)]] = 100_000
    """The most steps that a client learns from. They are spread evenly over a longer log."""

    @property
    def reward_column(self) -> str | None:
        """Return `reward`, unless it is a function."""
        return None if callable(self.reward) or names_a_class(self.reward) else self.reward

    @property
    def numeric_columns(self) -> list[str]:
        """Return the names of the columns that hold a step's numbers."""
        names = [*self.observation, *self.action, self.reward_column, self.terminated]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def columns(self) -> list[str]:
        """Return the names of all the columns that are read."""
        return list(dict.fromkeys(filter(None, [*self.numeric_columns, self.episode, self.time])))

    @field_validator("reward")
    @classmethod
    def _is_a_column_or_code(cls, reward: Any) -> Any:
        if not (reward is None or isinstance(reward, str) or callable(reward)):
            raise ValueError('give a column\'s name, "module:function", or in Python the function.')
        return reward or None

    @model_validator(mode="after")
    def _the_action_is_not_given_away(self) -> Self:
        if both := set(self.observation).intersection(self.action):
            raise ValueError(
                f"'{min(both)}' is in both observation and action, so the policy would only copy "
                "it. An observation of the last action needs a column that is one row later."
            )
        return self
