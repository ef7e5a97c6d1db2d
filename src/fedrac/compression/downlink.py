"""Send a client only the way from the networks that it holds to those that it should have.

The coordinator keeps a copy of what each client holds, so the next message makes up for what one
leaves out. A packed network is a checksum of the result, and then the codec's bytes, if it moves.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrac.compression.codec import CheckedCodec
from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.copying import changed
from fedrac.core.errors import BadInput
from fedrac.core.plugins import name_of
from fedrac.federation.server.aggregation import Aggregation
from fedrac.federation.server.dispatch import Results, Send
from fedrac.federation.server.strategy_checks import overrides
from fedrac.federation.state import State
from fedrac.federation.tasks import Task, Train
from fedrac.learners.protocol import Exchange

CHECKSUM_BYTES = 4
MOST_HELD = 250_000_000  # weights, in the coordinator's copies of all clients' networks


class CompressedAggregation(Aggregation):
    """Packs the networks in each task to train. The changes still apply to the exact ones."""

    def __init__(self, config: Config) -> None:
        if overrides(config, "private_parts"):
            raise BadInput(
                "federation.compression and federation.codec do not work with the strategy "
                f"{name_of(config.federation.strategy)}, which has private parts."
            )
        self._codec = CheckedCodec(config)

    def begin_round(self, state: State) -> None:
        weights = state.clients * sum(network.size for network in state.weights.values())
        if weights > MOST_HELD:
            raise BadInput(
                "federation.compression keeps a copy of each client's networks. That would be "
                f"{weights:,} weights, and the limit is {MOST_HELD:,}."
            )
        self._held = dict(state.held_weights)
        self._aimed_at: dict[int, Arrays] = {}  # the exact networks, as last sent in this round
        self._first: dict[int, Arrays] = {}  # what each client held after its first exchange

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Results:
        packed = [self._packed(task) if isinstance(task, Train) else task for task in tasks]
        return super().exchange(send, packed)

    def end_round(self, state: State) -> State:
        return replace(state, held_weights=self._held)

    def _packed(self, task: Train) -> Train:
        """Return `task` with its networks as the client will read them: whole, the first time."""
        held = self._held.get(task.client, {})
        aimed_at = self._aimed_at.get(task.client, {})
        weights = {name: np.asarray(x, np.float32) for name, x in task.weights.items()}
        packed = {}
        for name in [name for name in weights if name in held]:
            # An actor that has not moved must stay the one that took the round's steps.
            is_unmoved = name in aimed_at and np.array_equal(task.weights[name], aimed_at[name])
            share = _share_of_bytes(task.exchange_for(name))
            data = b"" if is_unmoved else self._codec.encode(weights[name] - held[name], share)
            weights[name] = _moved(self._codec, held[name], data)
            packed[name] = _checksum(weights[name]) + data
        self._held[task.client] = held | weights
        self._aimed_at[task.client] = aimed_at | task.weights
        if not task.exchange.number:
            self._first[task.client] = weights
        first = self._first[task.client] if task.exchange.number else {}
        return changed(task, weights=weights, packed=packed, round_start_weights=first)


class HeldWeights:
    """The networks that a site last got to train, from which it unpacks the next."""

    def __init__(self, config: Config) -> None:
        self._codec = CheckedCodec(config)
        self._held: Arrays = {}

    def unpack(self, task: Task) -> Task:
        """Return `task` with its weights, or as it is if the site holds other ones than it should.

        That happens after a restart, or a lost message. The site is then sent them whole.
        """
        if not isinstance(task, Train):
            return task
        weights = dict(task.weights)
        for name, packed in task.packed.items():
            if name not in self._held:
                return task
            weights[name] = self._held[name]  # which is right, if this was unpacked before
            if _checksum(weights[name]) != packed[:CHECKSUM_BYTES]:
                weights[name] = _moved(self._codec, weights[name], packed[CHECKSUM_BYTES:])
            if _checksum(weights[name]) != packed[:CHECKSUM_BYTES]:
                return task
        self._held |= task.round_start_weights | weights
        return replace(task, weights=weights, packed={})


def _share_of_bytes(exchange: Exchange) -> float:
    """Return an exchange's bytes over their mean in the round. The first gets half of them all.

    It must make up for the rounds that the client sat out, and its actor takes the round's steps.
    """
    if exchange.total == 1:
        return 1.0
    half = exchange.total / 2
    return half if exchange.number == 0 else half / (exchange.total - 1)


def _moved(codec: CheckedCodec, held: np.ndarray, data: bytes) -> np.ndarray:
    return held + codec.decode(data, held.size) if data else held


def _checksum(weights: np.ndarray) -> bytes:
    return zlib.crc32(weights.tobytes()).to_bytes(CHECKSUM_BYTES)
