"""Store a policy and load it. That needs only NumPy and safetensors, and runs no code."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from fedrac.core.arrays import Arrays, damaged, load_arrays, prefixed, save_arrays, under
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.models.built_in import built_in_network
from fedrac.models.modules import as_network
from fedrac.models.networks import BoundNetwork, Network, Normaliser
from fedrac.models.perceptron import ACTIVATIONS, BuiltIn
from fedrac.models.policy import Policy

POLICY_FILE = "policy.safetensors"
LAST_FILE = "last.safetensors"  # in an ended run whose POLICY_FILE is its best policy
SHARED_FILE = "shared.safetensors"  # in place of both, where each client has a policy of its own
CHECKPOINT_FILE = "checkpoint.safetensors"
FORMAT_VERSION = 3  # version 1 had no activation, context or masks, and 2 had only perceptrons


@dataclass(frozen=True)
class _NetworkWithoutCode(Network):
    """A user's own network whose class was not given. It can be stored again, but cannot act."""

    name: str = ""
    stored_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.stored_shapes

    def apply(self, *arguments: Any, **named: Any) -> NoReturn:
        raise BadInput(
            f"This policy has its own network, {self.name}, and a policy file never runs code. "
            f"Import that class, and load the policy with network={self.name}."
        )

    initial_weights = apply


def save_policy(policy: Policy, path: Path, private: bool = False) -> None:
    """Store a policy atomically. Only the owner can read a `private` one, or one with a context."""
    arrays = prefixed("observation", policy.normalise._asdict())
    arrays |= prefixed("actor", policy.network.weights | {"log_std": policy.log_std})
    spaces = policy.spaces if policy.needs else replace(policy.spaces, context=[])
    facts = {"spaces": spaces.to_json()} | _facts_of(policy.network.architecture)
    if policy.context:
        facts["given"] = policy.context
    if policy.wrappers:
        facts["wrappers"] = policy.wrappers
    if policy.bound:
        facts["bound"] = policy.bound
    if policy.guard:
        facts["guard"] = policy.guard
    save_arrays(path, arrays, "policy", FORMAT_VERSION, facts, private or bool(policy.context))


def policy_file_in(folder: Path, last: bool = False) -> Path:
    """Return the file of a folder's best policy, or of its last one."""
    has_shared = (folder / SHARED_FILE).is_file()
    if not (folder / POLICY_FILE).exists() and (has_shared or (folder / CHECKPOINT_FILE).is_file()):
        for_others = f" For a client that never trained, take {folder / SHARED_FILE}."
        raise BadInput(
            f"Each client of {folder} has a policy of its own. Choose one with --client NAME, or "
            f"in Python with client=.{for_others if has_shared else ''}"
        )
    has_other_last = last and (folder / LAST_FILE).is_file()
    return folder / (LAST_FILE if has_other_last else POLICY_FILE)


def load_policy(path: str | os.PathLike[str], network: type[Network] | None = None) -> Policy:
    """Load a run's folder or a policy file, or raise BadInput.

    Args:
        path: The folder or the file.
        network: The class of the policy's own network, without which such a policy cannot act.
    """
    path = Path(path)
    if path.is_dir():
        path = policy_file_in(path)
    arrays, facts = load_arrays(path, "policy", FORMAT_VERSION)
    try:
        spaces = Spaces(**facts["spaces"])
        normaliser = Normaliser(**under("observation", arrays))
        if normaliser.mean.size != spaces.observation_size:
            raise ValueError("its statistics do not fit its spaces")
        if spaces.correction and not facts["bound"] > 0:
            raise ValueError("its correction has no bound")
        read = _own_network if "network" in facts else _built_in
        actor = read(under("actor", arrays), facts, spaces)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    if network:
        actor = _with_code(actor, as_network(network), path)
    policy = Policy(spaces, normaliser, actor, facts.get("given", {}), facts.get("wrappers", []))
    return replace(policy, bound=facts.get("bound"), guard=facts.get("guard", ""))


def _facts_of(network: Network) -> dict[str, Any]:
    if isinstance(network, BuiltIn):
        facts = {"layers": len(network.hidden) + 1, "activation": network.activation}
        return facts | ({"memory": network.memory} if network.memory else {})
    name = network.name if isinstance(network, _NetworkWithoutCode) else type(network).__name__
    return {"network": name, "hidden": network.hidden, "parts": list(network.shapes())}


def _built_in(arrays: Arrays, facts: dict[str, Any], spaces: Spaces) -> BoundNetwork:
    hidden = tuple(len(arrays[f"{depth}/biases"]) for depth in range(facts["layers"] - 1))
    activation = facts.get("activation", "relu")
    if activation not in ACTIVATIONS:
        raise ValueError("its activation is unknown")
    outputs = spaces.actions.outputs
    memory = facts.get("memory", 0)
    architecture = built_in_network(spaces, outputs, hidden, memory, activation=activation)
    shapes = architecture.shapes()
    if any(arrays[name].shape != shape for name, shape in shapes.items()):
        raise ValueError("its network does not fit its spaces")
    return BoundNetwork(architecture, tuple(arrays[name] for name in shapes), arrays["log_std"])


def _own_network(arrays: Arrays, facts: dict[str, Any], spaces: Spaces) -> BoundNetwork:
    shapes = {name: arrays[name].shape for name in facts["parts"]}
    architecture = _NetworkWithoutCode(
        spaces.input_size,
        spaces.actions.outputs,
        tuple(facts["hidden"]),
        facts["network"],
        shapes,
        actions=spaces.actions.outputs,
    )
    return BoundNetwork(architecture, tuple(arrays[name] for name in shapes), arrays["log_std"])


def _with_code(stored: BoundNetwork, kind: type[Network], path: Path) -> BoundNetwork:
    """Return `stored` with the user's class as its architecture, if their arrays are the same."""
    described = stored.architecture
    if not isinstance(described, _NetworkWithoutCode):
        raise BadInput(f"{path} has a built-in network, so leave network= out.")
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise BadInput(f"network= takes the class {described.name} itself, not {kind!r:.80}.")
    architecture = kind(
        described.inputs, described.outputs, described.hidden, actions=described.actions
    )
    if list(architecture.shapes().items()) != list(described.shapes().items()):
        raise BadInput(
            f"{kind.__name__} has other weights than {path}, which {described.name} trained."
        )
    return replace(stored, architecture=architecture)
