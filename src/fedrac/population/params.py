"""The keyword arguments that set one client apart, and how they are shown."""

from pathlib import Path
from typing import Any

from fedrac.envs.driving.maps import map_name

Params = dict[str, Any]

MAP = "map"  # the one argument that is known to name a file


def shown(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return map_name(Path(value)) if name == MAP and isinstance(value, str) else str(value)


def show_params(params: Params) -> str:
    return ", ".join(f"{name}={shown(name, value)}" for name, value in params.items())
