"""Check a site's description of its spaces, before anything is sized by it."""

import json
import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedrac.config.base import Section
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.images import is_image
from fedrac.sites.protocol import Malformed

MAX_SIZE = 1_000_000  # of a flat observation, and of the actor's output

Size = Annotated[int, Field(ge=0, le=MAX_SIZE)]
Shape = Annotated[list[Size], Field(max_length=16)]
Whole = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]
Parts = Annotated[list["Observation"], Field(min_length=1)]


class _Array(Section):
    kind: Literal["Box", "MultiBinary"]
    shape: Shape


class _Image(Section):
    kind: Literal["Image"]
    shape: Shape

    @model_validator(mode="after")
    def _is_a_grid(self) -> Self:
        if not is_image(tuple(self.shape), np.uint8):
            raise ValueError("no image has this shape")
        return self


class _Choices(Section):
    kind: Literal["Discrete", "MultiDiscrete"]
    shape: Shape
    sizes: list[Annotated[Size, Field(ge=1)]]
    starts: list[Annotated[int, Field(gt=-(2**62), lt=2**62)]]

    @model_validator(mode="after")
    def _fills_its_shape(self) -> Self:
        if not len(self.sizes) == len(self.starts) == math.prod(self.shape):
            raise ValueError("sizes and starts do not fill the shape")
        return self


class _Text(Section):
    kind: Literal["Text"]
    length: Size
    characters: str


class _Sequence(Section):
    kind: Literal["Tuple", "OneOf"]
    parts: Parts


class _Dict(Section):
    kind: Literal["Dict"]
    keys: list[str | int]
    parts: Parts

    @model_validator(mode="after")
    def _names_each_part(self) -> Self:
        if len(self.keys) != len(self.parts):
            raise ValueError("keys and parts differ in number")
        return self


class _ChoiceAction(_Choices):
    kind: Literal["Discrete", "MultiDiscrete", "MultiBinary"]  # type: ignore[assignment]
    dtype: Whole


class _BoxAction(Section):
    kind: Literal["Box"]
    shape: Shape
    real: Literal[True] | None = None
    low: list[float | None]
    high: list[float | None]
    dtype: Literal["float16", "float32", "float64"] | Whole

    @model_validator(mode="after")
    def _is_bounded_in_order(self) -> Self:
        if not len(self.low) == len(self.high) == math.prod(self.shape):
            raise ValueError("the bounds do not fill the shape")
        if (np.array(self.low, float) > np.array(self.high, float)).any():  # None becomes NaN
            raise ValueError("low is above high")
        return self


Observation = Annotated[
    _Array | _Image | _Choices | _Text | _Sequence | _Dict, Field(discriminator="kind")
]


class _TupleAction(Section):
    kind: Literal["Tuple"]
    parts: Annotated[list["Action"], Field(min_length=1)]


class _DictAction(_Dict):
    parts: Annotated[list["Action"], Field(min_length=1)]  # type: ignore[assignment]


Action = Annotated[
    _BoxAction | _ChoiceAction | _TupleAction | _DictAction, Field(discriminator="kind")
]


class _Spaces(Section):
    observation: Observation
    action: Action


def encode_spaces(spaces: Spaces) -> bytes:
    return json.dumps({"observation": spaces.observation, "action": spaces.action}).encode()


def decode_spaces(body: bytes) -> Spaces:
    """Return the spaces that a site has described, or raise Malformed."""
    try:
        spaces = Spaces(**_Spaces.model_validate_json(body).model_dump(exclude_none=True))
    except ValueError:
        raise Malformed("they are not a description of Gymnasium spaces") from None
    sizes = spaces.observation_size + spaces.pixels, spaces.actions.outputs
    if not all(0 < size <= MAX_SIZE for size in sizes):
        raise Malformed(f"one is empty, or has more than {MAX_SIZE:,} numbers")
    return spaces
