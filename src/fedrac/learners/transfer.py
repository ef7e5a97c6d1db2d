"""Carry trained networks over to a population whose context has other ranges, or more names."""

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.context import Category, Number
from fedrac.learners.registry import learner_for
from fedrac.models.built_in import built_in_of

POINTS = 17  # at which a number's old input is matched


def transferred(config: Config, weights: Arrays, old: Spaces, new: Spaces) -> Arrays:
    """Return weights for `new`'s inputs that compute what `weights` did. A new name is unused."""
    if old.context == new.context:
        return weights
    mixing, offset = _change_of_inputs(old, new)
    learner = learner_for(config, old)
    carried = {}
    for network, flat in weights.items():
        bound = getattr(learner, "actor" if network == "actor" else "critic").unpack(flat)
        arrays = dict(bound.weights)
        for layer in built_in_of(bound, "A context").input_columns():
            matrix = arrays[f"{layer}/weights"]
            others, for_context = np.hsplit(matrix, [matrix.shape[1] - old.told.size])
            arrays[f"{layer}/weights"] = np.hstack([others, for_context @ mixing])
            arrays[f"{layer}/biases"] = arrays[f"{layer}/biases"] + for_context @ offset
        carried[network] = np.concatenate([*arrays.values(), bound.log_std], None, dtype=np.float32)
    return carried


def _change_of_inputs(old: Spaces, new: Spaces) -> tuple[np.ndarray, np.ndarray]:
    """Return `mixing` and `offset`, where the old inputs are mixing @ the new ones + offset."""
    mixing = np.zeros((old.told.size, new.told.size))
    offset = np.zeros(old.told.size)
    places = _places(new)
    for name, (before, rows) in _places(old).items():
        if name not in places or type(places[name][0]) is not type(before):
            raise BadInput(
                f"start_from: its networks are told '{name}', a {type(before).__name__.lower()}. "
                "Name it in population.context, with values of that kind."
            )
        after, columns = places[name]
        mixing[rows, columns], offset[rows] = _matched(before, after)
    return mixing, offset


def _places(spaces: Spaces) -> dict[str, tuple[Number | Category, slice]]:
    ends = np.cumsum([parameter.size for parameter in spaces.told.parameters])
    pairs = zip(spaces.told.parameters, ends, strict=True)
    return {each.name: (each, slice(end - each.size, end)) for each, end in pairs}


def _matched(before: Number | Category, after: Number | Category) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the offset that turn one parameter's new inputs into its old ones.

    They are exact unless one scale is logarithmic. A new category starts as the old ones' mean.
    """
    if isinstance(after, Category):
        known = getattr(before, "categories", ())
        mean = [1 / before.size] * before.size
        columns = [before.encode(each) if each in known else mean for each in after.categories]
        return np.transpose(columns), np.zeros(before.size)
    values = (np.geomspace if after.log else np.linspace)(after.low, after.high, POINTS)
    inputs = [[*after.encode(value), 1] for value in values]
    slope, offset = np.linalg.lstsq(inputs, list(map(before.encode, values)), rcond=None)[0]
    return slope, offset
