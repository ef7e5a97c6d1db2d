import numpy as np
import pytest
from helpers import small_on

import fedrac
from fedrac.compression.codec import CheckedCodec


def codec_for(compression):
    return CheckedCodec(small_on("tanks:Tank", {"federation.compression": compression}))


@pytest.mark.parametrize("seed", range(20))
def test_it_keeps_to_its_size_and_never_adds_to_the_error(seed):
    rng = np.random.default_rng(seed)
    compression = rng.uniform(2, 100)
    count = rng.integers(1, 20_000)
    vector = (10 ** rng.uniform(-20, 10) * rng.standard_t(rng.uniform(1, 9), count)).astype("f")
    codec = codec_for(compression)
    data = codec.encode(vector)
    assert len(data) <= max(100, vector.nbytes / compression)
    error = codec.decode(data, count) - vector.astype(float)
    assert np.linalg.norm(error) < np.linalg.norm(vector.astype(float))


@pytest.mark.parametrize(("compression", "bits"), [(8, 4), (16, 2), (32, 1)])
def test_on_a_normal_vector_it_is_near_the_least_error_that_any_codec_has(compression, bits):
    vector = np.random.default_rng(0).normal(size=10_000).astype("f")
    codec = codec_for(compression)
    error = np.std(codec.decode(codec.encode(vector), vector.size) - vector)
    assert 2**-bits < error < 1.45 * 2**-bits  # Shannon's bound


def test_zeros_stay_zeros():
    codec = codec_for(8)
    assert not codec.decode(codec.encode(np.zeros(1000, "f")), 1000).any()


@pytest.mark.parametrize("damage", [lambda d: d[:40], lambda d: b"", lambda d: b"\xff" * len(d)])
def test_damaged_data_is_refused(damage):
    codec = codec_for(8)
    data = codec.encode(np.random.default_rng(0).normal(size=1000).astype("f"))
    with pytest.raises(fedrac.BadInput, match="The codec"):
        codec.decode(damage(data), 1000)
