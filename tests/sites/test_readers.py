"""Whatever the other side sends gives a message of the protocol, or a clear refusal."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, save

from fedrac import BadInput, Config
from fedrac.core.moments import Moments, Statistics
from fedrac.envs.mountain_car import ShiftedMountainCar
from fedrac.federation.tasks import Train
from fedrac.learners.protocol import Steering
from fedrac.rollouts.describe import describe
from fedrac.sites import wire
from fedrac.sites.descriptions import decode_spaces, encode_spaces
from fedrac.sites.protocol import Malformed
from fedrac.sites.settings import decode_settings, encode_settings

SPACES, SIZES = describe(ShiftedMountainCar()), {"actor": 34, "critic": 33}
WEIGHTS = {name: np.ones(size, np.float32) for name, size in SIZES.items()}
MOMENTS = Statistics(Moments.of(np.eye(2)), Moments.of(np.arange(2)))
SOUND = Train(1, 0, SPACES, WEIGHTS, MOMENTS, dict.fromkeys(SIZES, Steering()))
TASK = wire.encode_task(SOUND)
REPORT = wire.encode_outcome(
    SOUND.answer(steps=2, changes=WEIGHTS, statistics=MOMENTS, metrics={"kl": 0.1}), Config()
)
TERMS = encode_settings(Config(), 0)
OWN = Config(population={"env": "Pendulum-v1"})

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "Box", "train"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
ARRAYS = st.builds(
    np.full,
    st.sampled_from([(), (0,), (2,), (34,), (2, 17)]),
    st.sampled_from([0, 1, 100]),
    st.sampled_from(["float16", "float32", "float64", "int8", "bool"]),
)


@st.composite
def altered(draw, value):
    """`value`, with one part of it replaced or dropped."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 9)) == 9:
        return draw(JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(altered(value[key]))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    return copy


def spliced(body):
    places = st.integers(0, len(body))
    return st.builds(
        lambda at, new: body[:at] + new + body[at + 1 :], places, st.binary(max_size=2)
    )


def as_json(body):
    return altered(json.loads(body)).map(lambda value: json.dumps(value).encode())


def as_arrays(body):
    arrays = load(body)
    facts = as_json(arrays["facts"].tobytes()).map(lambda text: np.frombuffer(text, np.uint8))
    changes = st.dictionaries(st.sampled_from(sorted(arrays)), ARRAYS, min_size=1, max_size=2)
    return (changes | st.fixed_dictionaries({"facts": facts})).map(lambda new: save(arrays | new))


@settings(max_examples=100)
@given(as_arrays(TASK) | spliced(TASK))
def test_a_task_fits_the_networks_or_is_refused(body):
    with suppress(Malformed):
        task = wire.decode_task(body, 0, SPACES, SIZES)
        assert task.weights["actor"].shape == (34,) and np.isfinite(task.weights["actor"]).all()


@settings(max_examples=100)
@given(as_arrays(REPORT) | spliced(REPORT))
def test_a_report_is_its_own_clients_or_is_refused(body):
    with suppress(Malformed):
        task = wire.decode_task(TASK, 7, SPACES, SIZES)
        assert wire.decode_outcome(body, task, Config()).client == 7


@settings(max_examples=100)
@given(as_json(encode_spaces(SPACES)) | spliced(encode_spaces(SPACES)))
def test_spaces_have_a_size_or_are_refused(body):
    with suppress(Malformed):
        spaces = decode_spaces(body)
        assert spaces.observation_size > 0 and spaces.actions.outputs > 0


@settings(max_examples=100)
@given(as_json(TERMS) | spliced(TERMS))
def test_settings_leave_the_sites_environment_alone_or_are_refused(body):
    with suppress(BadInput):
        assert decode_settings(body, OWN)[1].population.env == "Pendulum-v1"


@pytest.mark.parametrize("body", [b"[" * 100_000, b'{"a":' * 100_000, b"9" * 5000], ids=len)
def test_json_past_a_limit_is_refused(body):
    with pytest.raises(Malformed):
        decode_spaces(body)
    with pytest.raises(BadInput):
        decode_settings(b'{"client": 0, "settings": {"seed": %s}}' % body, OWN)
    with pytest.raises(Malformed):
        wire.decode_task(save({"facts": np.frombuffer(body, np.uint8)}), 0, SPACES, SIZES)
