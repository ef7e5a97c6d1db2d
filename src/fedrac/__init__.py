"""Federated PPO: many environments train one policy and keep their trajectories."""

import importlib
from typing import TYPE_CHECKING, Any

from fedrac.core.version import __version__ as __version__

if TYPE_CHECKING:
    from fedrac.compression.codec import Codec as Codec
    from fedrac.config import Config as Config
    from fedrac.core.errors import BadInput as BadInput
    from fedrac.core.errors import RunFailed as RunFailed
    from fedrac.core.errors import Stop as Stop
    from fedrac.federation.client.transform import Transform as Transform
    from fedrac.federation.server.strategies import FedAvg as FedAvg
    from fedrac.learners.ppo.losses import Loss as Loss
    from fedrac.learners.protocol import Learner as Learner
    from fedrac.learners.protocol import LocalUpdate as LocalUpdate
    from fedrac.learners.protocol import Steering as Steering
    from fedrac.loading import load_policy as load_policy
    from fedrac.models.networks import Network as Network
    from fedrac.models.policy import Policy as Policy
    from fedrac.personal.run import personalise as personalise
    from fedrac.runs.evaluate import evaluate as evaluate
    from fedrac.runs.train import Run as Run
    from fedrac.runs.train import resume as resume
    from fedrac.runs.train import train as train
    from fedrac.study.run import run_study as run_study
    from fedrac.study.tuning.run import tune as tune

# Names load on first use, so that `--help` and `load_policy` do not pay for the trainer.
_HOMES = {
    "BadInput": "core.errors",
    "Codec": "compression.codec",
    "Config": "config",
    "FedAvg": "federation.server.strategies",
    "Learner": "learners.protocol",
    "LocalUpdate": "learners.protocol",
    "Loss": "learners.ppo.losses",
    "Network": "models.networks",
    "Policy": "models.policy",
    "Run": "runs.train",
    "RunFailed": "core.errors",
    "Steering": "learners.protocol",
    "Stop": "core.errors",
    "Transform": "federation.client.transform",
    "evaluate": "runs.evaluate",
    "load_policy": "loading",
    "personalise": "personal.run",
    "resume": "runs.train",
    "run_study": "study.run",
    "train": "runs.train",
    "tune": "study.tuning.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedrac' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fedrac.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
