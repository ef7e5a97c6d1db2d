"""A policy as one C99 header, which allocates nothing and needs only libm."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic
from fedrac.core.spaces.actions import BoxActions, input_limits, leaves_of
from fedrac.core.spaces.context import LIMIT, ROUNDING, Category, Number
from fedrac.core.spaces.observations import column_names
from fedrac.core.version import __version__
from fedrac.models.built_in import built_in_of
from fedrac.models.memory import CHANGE_GAIN, CHANGE_SIZE, Recurrent
from fedrac.models.policy import Policy

log = logging.getLogger("fedrac")

MOST_LISTED = 100  # readings that the header's comment names
LARGEST_EXACT = 2**24  # of the whole numbers in a float
FLOAT32 = np.finfo(np.float32)


def export_c(policy: Policy, path: Path) -> None:
    """Write `policy` to `path` as a header. Each of its names begins with the file's stem."""
    prefix = path.stem.replace("-", "_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise BadInput(
            f"The header's names begin with its file's, and '{path.stem}' cannot begin a name in "
            "C. Use letters, digits and underscores, with a letter first."
        )
    network = built_in_of(policy.network, "A C header")
    if policy.spaces.images:
        raise BadInput("A C header has no convolutions for this policy's images. Export ONNX.")
    cell = network if isinstance(network, Recurrent) else None
    is_double = policy.normalise.mean.dtype == np.float64
    if is_double:
        log.warning(
            "This header takes its observations as doubles. One of them varies too little for "
            "its size, and a float would lose it."
        )
    told = policy.spaces.told.parameters if policy.needs else []
    templates = Environment(
        loader=PackageLoader("fedrac.models.export", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"c": _literal, "c_array": _array, "quoted": _quoted}
    header = templates.get_template("policy.h.jinja").render(
        version=__version__,
        name=prefix,
        policy=policy,
        perceptron=cell.head if cell else network,
        layers=policy.layers[-1 - len(network.hidden) :],
        cell=cell,
        change_gain=CHANGE_GAIN,
        change_size=CHANGE_SIZE,
        limits=input_limits(policy.spaces.actions),
        reading="double" if is_double else "float",
        observation_size=policy.spaces.uncorrected.observation_size,
        readings=column_names(policy.spaces.observation)[:MOST_LISTED],
        context=[_parameter(each) for each in told],
        context_limit=LIMIT,
        actions=list(_actions(policy)),
    )
    write_atomic(path, header, private=bool(policy.context))


def _parameter(parameter: Number | Category) -> dict[str, Any]:
    """Return what the template needs to check and to encode one value of the context."""
    if isinstance(parameter, Category):
        return {"name": parameter.name, "categories": list(parameter.categories)}
    low, high = parameter.limits
    centre, slope = parameter.line
    return {
        "name": parameter.name,
        "categories": [],
        "range": parameter.describe_range(),
        "low": low - ROUNDING * abs(low),
        "high": high + ROUNDING * abs(high),
        "log": parameter.log,
        "centre": centre,
        "slope": slope,
    }


def _actions(policy: Policy) -> Iterator[dict[str, Any]]:
    """Yield what the template needs for each number of an action, in Gymnasium's order."""
    for path, actions, span in leaves_of(policy.spaces.env_actions):
        stem = "action" + "".join(f"[{key!r}]" for key in path)
        names = [f"{stem}{list(index) or ''}" for index in np.ndindex(*actions.shape)]
        if isinstance(actions, BoxActions):
            lows, highs = _floats_within(actions.low, actions.high)
            for place, name in enumerate(names):
                yield {
                    "name": name,
                    "first": span.start + place,
                    "options": 0,
                    "scale": actions.scale[place],
                    "centre": actions.centre[place],
                    "low": lows[place],
                    "high": highs[place],
                    "is_integer": actions.is_integer,
                }
            continue
        if (abs(actions.starts) + actions.choices).max() > LARGEST_EXACT:
            raise BadInput(f"A C header gives floats, which hold no choice past {LARGEST_EXACT:,}.")
        firsts = span.start + np.cumsum([0, *actions.choices])
        for name, first, options, start in zip(
            names, firsts, actions.choices, actions.starts, strict=False
        ):
            yield {"name": name, "first": first, "options": options, "start": start}


def _floats_within(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return finite float32 bounds that are no wider than these."""
    lowest, highest = (
        each.clip(FLOAT32.min, FLOAT32.max).astype(np.float32) for each in (low, high)
    )
    lowest[lowest < low] = np.nextafter(lowest[lowest < low], FLOAT32.max)
    highest[highest > high] = np.nextafter(highest[highest > high], FLOAT32.min)
    return lowest, highest


def _literal(number: Any, kind: str = "float") -> str:
    """Return the shortest text that C reads as exactly this float, or this double."""
    if kind == "double":
        return repr(float(number))
    return f"{np.float32(np.clip(float(number), FLOAT32.min, FLOAT32.max))!s}f"


def _array(numbers: np.ndarray, kind: str = "float") -> str:
    return ", ".join(_literal(number, kind) for number in np.ravel(numbers))


def _quoted(value: Any) -> str:
    """Return a user's text as JSON that cannot open or end a comment, or hold a trigraph."""
    return json.dumps(value).replace("*", r"\u002a").replace("??", r"?\u003f")
