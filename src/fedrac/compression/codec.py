"""Turn a vector into few bytes, and back into nearly that vector."""

import zlib

import numpy as np

from fedrac.config import Config
from fedrac.core.plugins import blaming, load_subclass, name_of

MOST_STEPS = 127  # to either side of 0, so that a number of steps fits a byte
SEARCHES = 7  # for the step, which is then within 5% of the best
FEWEST_BYTES = 100  # that a vector is allowed. A tiny one would otherwise never move
FLOAT = np.dtype("<f4")


class Codec:
    """Rounds each number to whole steps, and gives the commonest counts the shortest codes.

    Subclass this for a codec of your own, and override both methods. Neither may keep a state.
    """

    def encode(self, vector: np.ndarray, size: int) -> bytes:
        """Return the bytes to send for `vector`.

        Args:
            vector: Flat, finite and float32.
            size: The most bytes that `federation.compression` allows.
        """
        largest = float(np.abs(vector).max()) or 1.0
        too_fine = largest / MOST_STEPS
        coarse = 2.1 * largest  # every number rounds to 0
        data = _rounded(vector, coarse)
        for _ in range(SEARCHES):
            step = (too_fine * coarse) ** 0.5
            tried = _rounded(vector, step)
            if len(tried) <= size:
                coarse = step
                data = tried
            else:
                too_fine = step
        return data

    def decode(self, data: bytes, count: int) -> np.ndarray:
        """Return the vector of `count` numbers that `data` stands for."""
        [step] = np.frombuffer(data, FLOAT, 1)
        mask_bytes = (count + 7) // 8
        unpacked = zlib.decompressobj().decompress(data[FLOAT.itemsize :], mask_bytes + count)
        mask = np.frombuffer(unpacked, np.uint8, mask_bytes)
        has_steps = np.unpackbits(mask, count=count).astype(bool)
        vector = np.zeros(count, np.float32)
        vector[has_steps] = step * np.frombuffer(unpacked[mask_bytes:], np.int8)
        return vector


def _rounded(vector: np.ndarray, step: float) -> bytes:
    """Return the step that fits best, then which numbers are not 0, and then those in steps."""
    steps = np.rint(vector / np.float64(step))
    has_steps = steps != 0
    fitted_step = np.sum(vector * steps) / max(1, np.sum(steps**2))
    huffman = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    parts = [
        np.array(fitted_step, FLOAT).tobytes(),
        huffman.compress(np.packbits(has_steps).tobytes()),
        huffman.flush(zlib.Z_BLOCK),  # so that the steps get codes of their own
        huffman.compress(steps[has_steps].astype(np.int8).tobytes()),
        huffman.flush(),
    ]
    return b"".join(parts)


class CheckedCodec:
    """The run's codec, held to its interface. Any fault in it, or in its data, is BadInput."""

    def __init__(self, config: Config) -> None:
        given = config.federation.codec or Codec
        self._culprit = f"The codec {name_of(given)}"
        self._compression = config.federation.compression
        kind = load_subclass("federation.codec", given, Codec, config.import_path)
        with blaming(self._culprit):
            self._codec = kind()

    def encode(self, vector: np.ndarray, share: float = 1.0) -> bytes:
        """Return the bytes for `vector`, of which it is allowed `share` times the usual number."""
        size = max(FEWEST_BYTES, int(share * vector.nbytes / self._compression))
        with blaming(self._culprit):
            data = self._codec.encode(vector.copy(), size)
            if not isinstance(data, bytes):
                raise TypeError(f"encode() should return bytes, not {type(data).__name__}.")
        return data

    def decode(self, data: bytes, count: int) -> np.ndarray:
        with blaming(self._culprit):
            vector = np.asarray(self._codec.decode(data, count), np.float32)
            if vector.shape != (count,) or not np.isfinite(vector).all():
                raise ValueError(f"decode() should return {count} finite numbers.")
        return vector
