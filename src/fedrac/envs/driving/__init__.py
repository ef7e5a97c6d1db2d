"""One learning car in city traffic, on a real street map, simulated by SUMO."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedrac.envs.driving.env import Driving

__all__ = ["Driving"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that listing a folder of maps stays instant.
    if name == "Driving":
        from fedrac.envs.driving.env import Driving

        return Driving
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
