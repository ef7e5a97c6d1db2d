"""Federated PPO: many environments train one policy and keep their trajectories."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fedrac.config import Config as Config
    from fedrac.errors import BadInput as BadInput
    from fedrac.errors import RunFailed as RunFailed
    from fedrac.evaluation import evaluate as evaluate
    from fedrac.federation.strategies import FedAvg as FedAvg
    from fedrac.federation.strategies import Steering as Steering
    from fedrac.policy import Policy as Policy
    from fedrac.policy import load_policy as load_policy
    from fedrac.run import Run as Run
    from fedrac.run import resume as resume
    from fedrac.run import train as train
    from fedrac.study.conduct import run_study as run_study

# Names load on first use, so that `--help` and `load_policy` do not pay for the trainer.
_HOMES = {
    "BadInput": "errors",
    "Config": "config",
    "FedAvg": "federation.strategies",
    "Policy": "policy",
    "Run": "run",
    "RunFailed": "errors",
    "Steering": "federation.strategies",
    "evaluate": "evaluation",
    "load_policy": "policy",
    "resume": "run",
    "run_study": "study.conduct",
    "train": "run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedrac' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fedrac.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
