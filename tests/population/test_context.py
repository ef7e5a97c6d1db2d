"""Parameters that the policy is told."""

import json
import math
import warnings

import numpy as np
import onnxruntime
import pytest
from helpers import assert_same_arrays, cli, resume_here, small, small_on, train_here
from hypothesis import given
from hypothesis import strategies as st

import fedrac
from fedrac.backends.local import inline
from fedrac.core.spaces.context import EDGE, Context
from fedrac.models.export.onnx import export_onnx
from fedrac.models.policy_file import save_policy
from fedrac.population.context import describe_context
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve
from fedrac.store.folder import policy_in

pytestmark = pytest.mark.usefixtures("no_workers")

TOLD = {"population.context": ["shift"]}
DIALS = {
    "population.clients": 6,
    "population.vary": {
        "side": {"values": ["left", "right"]},
        "motor.gain": {"log_uniform": [1e-4, 1]},
    },
    "population.kwargs": {"motor": {"poles": 4}},
    "population.context": ["side", "motor.gain", "motor.poles"],
}
SEEN = np.array([[0.3], [-0.8]], np.float32)


def dial(side, gain):
    return {"side": side, "motor.gain": gain, "motor.poles": 4}


def described(values=None, **population):
    vary = {"vary": {"x": {"values": values}}} if values else {}
    config, clients = resolve(fedrac.Config(population={"context": ["x"]} | vary | population))
    return describe_context(config.population, clients)


@pytest.fixture(scope="module")
def dials(tmp_path_factory):
    settings = DIALS | {"federation.rounds": 25, "ppo.learning_rate": 0.02}
    return train_here(small_on("plants:Dial", settings), tmp_path_factory.mktemp("dials"))


def test_one_policy_serves_clients_that_want_opposite_actions(dials):
    assert (dials.policy.given(**dial("left", 0.01)).act(SEEN) < -0.2).all()
    assert (dials.policy.given(**dial("right", 0.01)).act(SEEN) > 0.2).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.mode": "pooled"},
        {"federation.mode": "alone", "federation.clients_per_round": 6},
        {"federation.order": "two-stage", "federation.exchanges": 2, "diagnostics.every": 5},
    ],
)
def test_every_mode_learns_from_it(tmp_path, settings):
    settings = DIALS | settings | {"federation.rounds": 15, "ppo.learning_rate": 0.02}
    run = train_here(small_on("plants:Dial", settings), tmp_path)
    assert run.mean_return > -2  # without it, the best for all is -3.92


def test_the_compiled_car_plays_gymnasiums_episodes_and_resumes_to_the_same_bits(tmp_path):
    fast = train_here(small(TOLD | {"ppo.actor_gain": 1}), tmp_path / "fast")
    slow = fedrac.evaluate(fast.folder, settings={"population.fast_paths": False}, workers=1)
    assert slow["mean_return"] == pytest.approx(fast.mean_return, rel=1e-3)
    train_here(small(TOLD | {"ppo.actor_gain": 1, "federation.rounds": 1}), tmp_path / "parts")
    assert_same_arrays(resume_here(tmp_path / "parts", 3).folder, fast.folder)


def test_a_robots_edit_is_a_context(tmp_path):
    config = small({"federation.rounds": 1}, "hoppers")
    [name] = config.population.vary
    run = train_here(
        small({"federation.rounds": 1, "population.context": [name]}, "hoppers"), tmp_path
    )
    thin, thick = (run.policy.given(**{name: x}) for x in config.population.vary[name].uniform)
    assert (thin.act(np.zeros(11)) != thick.act(np.zeros(11))).any()


def test_a_far_context_is_not_taken_for_other_units(tmp_path, caplog):
    far = {"population.vary": {"motor.gain": {"values": [-1, 0, 1, 1e6]}}}
    run = train_here(
        small_on("plants:Dial", far | {"population.context": ["motor.gain"]}), tmp_path
    )
    assert not any(record["left_out"] for record in run.metrics)
    assert "units" not in caplog.text


def test_scales_follow_the_values():
    def inputs(descriptions, *values):
        return [Context(descriptions).encode({"x": x})[0] / EDGE for x in values]

    logarithmic = described(vary={"x": {"log_uniform": [1e-9, 1e-3]}})
    assert inputs(logarithmic, 1e-9, 1e-6, 1e-3, 0) == pytest.approx([-1, 0, 1, -3], abs=1e-6)
    assert inputs(described([1, 10, 100]), 1, 10, 100) == pytest.approx([-1, 0, 1], abs=1e-6)
    assert inputs(described([1, 50, 99]), 1, 50, 99) == pytest.approx([-1, 0, 1], abs=1e-6)
    assert inputs(described(kwargs={"x": 7}), 7, 1000) == [0, 0]
    assert described([True, False]) == [{"name": "x", "categories": [False, True]}]


@given(st.lists(st.floats(-1e12, 1e12).map(lambda x: round(x, 9)), min_size=2, unique=True))
def test_no_trained_value_is_clipped(values):
    context = Context(described(values))
    inputs = [context.encode({"x": x})[0] for x in sorted(values)]
    assert inputs == sorted(inputs)
    assert (inputs[0], inputs[-1]) == pytest.approx((-EDGE, EDGE), rel=1e-3)


@pytest.mark.parametrize(
    ("population", "words"),
    [
        ({"kwargs": {"xx": 1}}, "Did you mean 'xx'"),
        ({"values": [1, "a"]}, "all numbers, or all text"),
        ({"kwargs": {"x": [0, 1]}}, '"x.0"'),
        ({"values": list(map(str, range(1001)))}, "the limit is 1,000"),
        ({"context": "x"}, "give a list"),
    ],
)
def test_a_bad_context_is_refused(population, words):
    with pytest.raises(fedrac.BadInput, match=words):
        described(**population)


def test_acting_needs_a_context_that_fits(dials):
    policy = dials.policy
    with pytest.raises(fedrac.BadInput, match=r"needs its context.*side.*policy\.given"):
        policy.act(SEEN)
    for context, words in [
        (dial("up", 0.1), "It knows: 'left', 'right'"),
        (dial("left", math.nan), "finite number"),
        ({"side": "left"}, "also needs motor.gain"),
        ({"sied": "left"}, "Did you mean 'side'"),
    ]:
        with pytest.raises(fedrac.BadInput, match=words):
            policy.given(**context)
    with pytest.warns(UserWarning, match="outside the range.*0.0001 to 1"):
        policy.given(**dial("left", 2))
    with warnings.catch_warnings(action="error"), pytest.raises(fedrac.BadInput, match="built in"):
        policy.given(**dial(np.str_("left"), np.float32(1))).given(side="right")


def test_a_policy_is_stored_with_its_context_built_in(dials, tmp_path):
    fixed = dials.policy.given(**dial("left", 0.1))
    save_policy(fixed, path := tmp_path / "fixed.safetensors")
    assert dials.policy.needs and not fedrac.load_policy(path).needs
    np.testing.assert_array_equal(fedrac.load_policy(path).act(SEEN), fixed.act(SEEN))


def test_onnx_takes_the_context_or_has_a_clients_built_in(dials, tmp_path):
    export_onnx(dials.policy, path := tmp_path / "plain.onnx")
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["context"])[0] == {
        "name": "side",
        "categories": ["left", "right"],
    }
    context = np.array([[1, 0.003, 4], [0, 0.5, 4]], np.float32)
    [actions] = session.run(["actions"], {"observations": SEEN, "context": context})
    wanted = dial("right", 0.003), dial("left", 0.5)
    expected = [dials.policy.given(**c).act(seen) for c, seen in zip(wanted, SEEN, strict=True)]
    np.testing.assert_allclose(actions, expected, atol=1e-5)

    assert cli("export", dials.folder, "--client=1", "--onnx", path).returncode == 0
    params = json.loads((dials.folder / "clients.json").read_text())["clients"][1]
    [actions] = onnxruntime.InferenceSession(path).run(["actions"], {"observations": SEEN})
    own = dials.policy.given(**dial(params["side"], params["motor.gain"]))
    np.testing.assert_allclose(actions, own.act(SEEN), atol=1e-5)


def test_clients_never_met_are_told_their_own(dials, caplog):
    wider = {"population.vary.motor.gain": {"uniform": [1.1, 1.2]}}
    assert fedrac.evaluate(dials.folder, settings=wider, workers=1)["mean_return"] > -2
    assert "outside the range" in caplog.text
    with pytest.raises(fedrac.BadInput, match="'up', which the policy was not trained on"):
        fedrac.evaluate(dials.folder, settings={"population.vary.side.values": ["up"]}, workers=1)


def begun_from(run, settings):
    config, clients = resolve(small_on("plants:Dial", settings | {"start_from": run.folder}))
    with inline(config, clients) as backend:
        return policy_in(config, first_state(coordinator_for(config, clients, backend)))


def test_start_from_keeps_the_actions_under_other_ranges_and_more_names(dials):
    vary = {
        "side": {"values": ["ahead", "right"]},
        "motor.gain": {"log_uniform": [0.01, 0.1]},
        "motor.volts": {"uniform": [1, 2]},
    }
    names = ["motor.volts", *DIALS["population.context"]]
    policy = begun_from(dials, DIALS | {"population.vary": vary, "population.context": names})
    np.testing.assert_allclose(
        policy.given(**dial("right", 0.02), **{"motor.volts": 1.9}).act(SEEN),
        dials.policy.given(**dial("right", 0.02)).act(SEEN),
        atol=1e-5,
    )
    with pytest.raises(fedrac.BadInput, match="are told 'side', a category"):
        begun_from(dials, DIALS | {"population.context": []})


def test_one_update_under_sgd_gives_a_clients_context_away():
    """As the manual warns."""
    alone = TOLD | {"federation.clients_per_round": 1, "federation.rounds": 1}
    config, clients = resolve(small(alone))
    with inline(config, clients) as backend:
        coordinator = coordinator_for(config, clients, backend)
        after, record = coordinator.run_round(before := first_state(coordinator))
    change = after.weights["critic"] - before.weights["critic"]
    weights, biases = change[:24].reshape(8, 3)[:, 2], change[24:32]
    shift = weights @ biases / (biases @ biases) / EDGE * 1.5
    assert shift == pytest.approx(clients[record["clients"][0]]["shift"], abs=1e-3)
