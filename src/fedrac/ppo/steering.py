"""The two ways that a caller can bend the learner's steps."""

from typing import NamedTuple

import numpy as np


class Steering(NamedTuple):
    """`proximal` · (local − received) joins the gradient. `correction` joins the step's
    direction, after clipping and after Adam's scaling."""

    proximal: float | None = None
    correction: np.ndarray | None = None
