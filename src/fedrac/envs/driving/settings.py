"""The driving task's settings, and what each may be."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from fedrac.core.errors import BadInput

CARS = {"weak": (1.0, 1.5), "strong": (3.0, 4.5)}  # acceleration and braking, in m/s²

Speed = Annotated[float, Field(ge=1, le=70, strict=True)]
Rate = Annotated[float, Field(ge=0.1, le=9, strict=True)]  # SUMO's emergency stop is 9 m/s²


class Settings(BaseModel, frozen=True):
    car: Literal["weak", "strong"]
    acceleration: Rate | None
    braking: Rate | None
    target_speed: Speed
    top_speed: Speed
    other_cars: Annotated[int, Field(ge=0, le=1000)]
    side: Literal["left", "right"]
    safeguards: bool
    episode_steps: Annotated[int, Field(ge=1, le=10_000)]
    render_mode: Literal["rgb_array"] | None

    @property
    def rates(self) -> tuple[float, float]:
        """The learning car's acceleration and braking: its kind's, unless they are given."""
        acceleration, braking = CARS[self.car]
        return self.acceleration or acceleration, self.braking or braking


def checked(**given: object) -> Settings:
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        rule = problem["msg"].replace("Input", "it", 1)
        raise BadInput(f"Driving's {problem['loc'][0]} is {problem['input']!r}: {rule}.") from None
    if settings.target_speed > settings.top_speed:
        raise BadInput(
            f"Driving's target_speed ({settings.target_speed:g} m/s) is out of reach: "
            f"lower it, or raise top_speed ({settings.top_speed:g} m/s)."
        )
    return settings
