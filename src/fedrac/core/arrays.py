"""Named arrays, and the versioned safetensors files that hold them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fedrac.core.documents import parse_json
from fedrac.core.errors import BadInput
from fedrac.core.files import check_format, damaged, write_atomic

Arrays = dict[str, np.ndarray]


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Undo `prefixed`."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}


def save_arrays(
    path: Path,
    arrays: Arrays,
    kind: str,
    version: int,
    facts: dict[str, Any],
    private: bool = False,
) -> None:
    """Write `arrays` and the JSON-ready `facts` atomically, with a checksum over both."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(facts, allow_nan=False)
    header = {
        "kind": f"fedrac {kind}",
        "format_version": str(version),
        "facts": text,
        "sha256": _checksum(arrays, text),
    }
    write_atomic(path, safetensors.numpy.save(arrays, header), private)


def load_arrays(path: Path, kind: str, version: int) -> tuple[Arrays, dict[str, Any]]:
    """Read what `save_arrays` wrote, or say why it cannot be read."""
    if not path.is_file():
        raise BadInput(f"There is no {kind} at {path}.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            if header.get("kind") != f"fedrac {kind}":
                raise BadInput(f"{path} is not a fedrac {kind}.")
            check_format(path, int(header["format_version"]), version)
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if header["sha256"] != _checksum(arrays, header["facts"]):
            raise ValueError("its checksum does not match")
        return arrays, parse_json(header["facts"])
    except BadInput:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error


def stored_version(path: Path) -> int | None:
    """Return the format version of a file that `save_arrays` wrote, or None for any other."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
        return int(header["format_version"]) if header["kind"].startswith("fedrac ") else None
    except (safetensors.SafetensorError, OSError, KeyError, ValueError):
        return None


def _checksum(arrays: Arrays, text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
