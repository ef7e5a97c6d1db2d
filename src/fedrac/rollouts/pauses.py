"""Tell an environment that is kept alive when its steps pause, and when they go on."""

from typing import Any, Literal

from fedrac.rollouts.layers import layers
from fedrac.rollouts.watchdog import watch


def notify(simulator: Any, event: Literal["on_pause", "on_resume"], timeout: float) -> None:
    """Call the method of that name, on the outermost wrapper or the environment that has one."""
    for layer in layers(getattr(simulator, "env", None)):
        if method := getattr(layer, event, None):
            with watch(timeout):
                method()
            return
