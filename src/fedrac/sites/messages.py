"""A message as bytes: safetensors, with one array that holds a little JSON."""

import json
import re
from typing import TypeVar

import numpy as np
import safetensors.numpy

from fedrac.config.base import Section
from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.moments import Moments, Statistics
from fedrac.federation.outcomes import Packed, Payloads, Report
from fedrac.federation.tasks import Task
from fedrac.sites.protocol import Malformed

Facts = TypeVar("Facts", bound=Section)


def arrays_of(message: Task | Report) -> Arrays:
    """Return the weights, changes, payloads and moments among the fields of a task or a report."""
    held = vars(message)
    packed = held.get("packed", {})
    arrays = {f"packed/{name}": np.frombuffer(data, np.uint8) for name, data in packed.items()}
    for kind in ("weights", "changes"):
        arrays |= {f"{kind}/{n}": x for n, x in held.get(kind, {}).items() if n not in packed}
    for client, payload in held.get("payloads", {}).items():
        arrays[f"payloads/{client}"] = np.frombuffer(payload, np.uint8)
    for name in ("statistics", "actions", "log_scales"):
        if moments := held.get(name):
            arrays |= prefixed(name, moments.to_arrays())
    return arrays


def encode_message(facts: Section, arrays: Arrays) -> bytes:
    text = json.dumps(facts.model_dump(exclude_defaults=True))
    arrays = arrays | {"facts": np.frombuffer(text.encode(), np.uint8)}
    return safetensors.numpy.save({n: np.asarray(array, order="C") for n, array in arrays.items()})


def decode_message(body: bytes, schema: type[Facts]) -> tuple[Facts, Arrays]:
    try:
        arrays = safetensors.numpy.load(body)
        return schema.model_validate_json(arrays.pop("facts").tobytes()), arrays
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise Malformed("it is cut short or damaged") from None


def packed_in(arrays: Arrays) -> Packed:
    return {name: array.tobytes() for name, array in under("packed", arrays).items()}


def payloads_in(arrays: Arrays) -> Payloads:
    payloads = under("payloads", arrays)
    if not all(re.fullmatch("[0-9]{1,7}", client) for client in payloads):
        raise Malformed("its payloads are not named after sites")
    return {int(client): payload.tobytes() for client, payload in payloads.items()}


def statistics_in(arrays: Arrays) -> Statistics | None:
    parts = _moments_under("statistics", arrays, Statistics.empty(1).to_arrays())
    return Statistics.from_arrays(parts) if parts else None


def moments_in(name: str, arrays: Arrays) -> Moments | None:
    parts = _moments_under(name, arrays, Moments.empty().to_arrays())
    return Moments.from_arrays(parts) if parts else None


def _moments_under(prefix: str, arrays: Arrays, example: Arrays) -> Arrays:
    parts = under(prefix, arrays)
    well_formed = parts.keys() == example.keys() and all(
        array.dtype == np.float64 and (array.ndim == 0 or not name.endswith("count"))
        for name, array in parts.items()
    )
    if parts and not well_formed:
        raise Malformed(f"its {prefix} are misshapen")
    return parts
