"""Tell an environment that is kept alive when its steps pause, and when they go on."""

from typing import Any, Literal

from fedrac.rollouts.layers import layers
from fedrac.rollouts.watchdog import watch


def notify(simulator: Any, event: Literal["on_pause", "on_resume"], timeout: float) -> None:
    """Call the method of that name, on the outermost wrapper or the environment that has one."""
    for member in getattr(simulator, "members", [simulator]):
        methods = (getattr(layer, event, None) for layer in layers(member.env))
        if method := next(filter(None, methods), None):
            with watch(timeout):
                method()
