"""The networks and the final policy that a site is given to keep.

Each site gets what it is scored with, and nothing that is personal to another.
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter

from fedrac.config import Config
from fedrac.core.documents import parse_json
from fedrac.federation.server.dispatch import plan_to_act
from fedrac.federation.state import Imitation, State
from fedrac.federation.tasks import Evaluate
from fedrac.models.policy_file import POLICY_FILE, save_policy
from fedrac.sites import wire
from fedrac.sites.protocol import Malformed
from fedrac.store.best import kept_state
from fedrac.store.folder import RunFolder, policy_in


class Handout:
    """What a run that has ended gives its sites."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._config = config
        self._kept = kept_state(folder, config)
        self._shared = folder.policy.read_bytes() if folder.policy.is_file() else None
        self.best = self._kept if folder.best_checkpoint.is_file() else None

    def policy(self, client: int) -> bytes:
        """Return a site's policy file: the best one, or the last if the run has no best."""
        if self._shared and client not in self._kept.own_units:
            return self._shared
        with TemporaryDirectory() as scratch:
            file = Path(scratch, POLICY_FILE)
            save_policy(policy_in(self._config, self._kept, client), file)
            return file.read_bytes()


def encode_networks(state: State, client: int) -> bytes:
    """Return a site's actor, critic and scales, in the form of a task that is not to be run."""
    [task] = plan_to_act(Evaluate, state, [client])
    return wire.encode_task(replace(task, weights=state.weights_of(client) | task.weights))


def encode_imitation(state: State | None) -> str:
    """Return how the run began from a controller, or "". A site needs it to fine-tune alone."""
    if not (imitation := state and state.current_imitation):
        return ""
    return json.dumps(imitation._replace(own_return=None, controller_return=None)._asdict())


def decode_imitation(text: str) -> Imitation | None:
    """Undo `encode_imitation`, or raise Malformed."""
    if not text:
        return None
    try:
        imitation = TypeAdapter(Imitation).validate_python(parse_json(text))
    except ValueError:
        raise Malformed("its start from the controller is misshapen") from None
    if imitation.scale <= 0:
        raise Malformed("its start from the controller has no scale")
    return imitation
