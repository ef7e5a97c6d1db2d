"""Bring what earlier releases stored up to today's form, as it is read. No file is rewritten."""

from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.layers import Table
from fedrac.core.arrays import Arrays, prefixed, under

OLD_VARIANCE_FLOOR = 1e-12  # versions 1 and 2 took a smaller variance for none


def upgrade_checkpoint(arrays: Arrays, facts: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """Return the arrays and the facts of a checkpoint of version 1 or 2, as version 3 has them."""
    arrays = arrays | prefixed("recent_moments", under("witnesses", arrays))
    arrays = _without_tiny_variances(arrays)
    pacing = {"betas": arrays["beta"], **facts.get("pace", {})}
    if "imitation" in facts:
        pacing["step_scale"] = facts["imitation"]["scale"]
    known = {name: np.asarray(value) for name, value in pacing.items() if value is not None}
    new_facts = {
        "clients": len(arrays["beta"]),
        "networks": ["actor", "critic"],
        "activation": "relu",
        "recent_moments": facts.get("witnesses", []),
        "keep_alive": False,
        "shared_units": [],
        "state_versions": [],
    }
    return arrays | prefixed("learner", known), new_facts | facts


def _without_tiny_variances(arrays: Arrays) -> Arrays:
    """Zero the variances that an older run ignored, so that its networks keep their inputs."""
    return arrays | {
        name: np.where(array > OLD_VARIANCE_FLOOR, array, 0.0)
        for name, array in arrays.items()
        if name.endswith("/variance") and not name.startswith("strategy/")
    }


def with_its_action_masks(stored: Config) -> Config:
    """Return a run's settings, without action masks if it began before there were any."""
    if "action_masks" in stored.population.model_fields_set:
        return stored
    return with_values(stored, {"population.action_masks": False})


def with_its_references(config: Config, stored: Table) -> Config:
    """Return a run's settings, without references if its `stored` ones are from before those."""
    if "references" in stored.get("evaluation", {}):
        return config
    return with_values(config, {"evaluation.references": []})
