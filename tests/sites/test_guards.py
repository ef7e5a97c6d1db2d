"""What each side checks before it uses the other's words."""

import json
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, get_args, get_origin

import gymnasium as gym
import numpy as np
import pytest
from certificates import issued_certificate
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple
from helpers import small
from hypothesis import given
from hypothesis import strategies as st

from fedrac import BadInput, Config, RunFailed
from fedrac.config.base import Shared, Tag, tagged
from fedrac.config.population import Draw
from fedrac.core.moments import Statistics
from fedrac.federation.outcomes import Report
from fedrac.federation.server.dispatch import screen
from fedrac.federation.tasks import Train
from fedrac.learners.protocol import Steering
from fedrac.rollouts.describe import describe
from fedrac.runs.serve import serve
from fedrac.sites import settings as shared
from fedrac.sites import wire
from fedrac.sites.backend import Endpoint
from fedrac.sites.descriptions import decode_spaces, encode_spaces
from fedrac.sites.endpoint import checked_certificate, make_certificate
from fedrac.sites.invitation import Invitation, read_invitation, write_invitation
from fedrac.sites.link import Link
from fedrac.sites.protocol import Malformed, Refusal

SPACES = describe(gym.make("Pendulum-v1"))
SIZES = {"actor": 5, "critic": 4}
WEIGHTS = {name: np.ones(size, np.float32) for name, size in SIZES.items()}
STEERING = {"actor": Steering(0.5, WEIGHTS["actor"]), "critic": Steering()}
TASK = Train(3, 1, SPACES, WEIGHTS, Statistics.empty(3), STEERING, hyperparameters={"beta": 0.25})
OWN = Config(population={"env": "Pendulum-v1", "kwargs": {"g": 9.0}})
TOKEN = "t" * 43


def received(**settings):
    return shared.decode_settings(json.dumps({"client": 0, "settings": settings}).encode(), OWN)[1]


def test_a_site_gets_the_settings_and_keeps_its_environment():
    config = small({"seed": 7, "population.seed": 8, "federation.strategy": "mine:Own"})
    client, settings = shared.decode_settings(shared.encode_settings(config, 2), OWN)
    assert (client, settings.seed, settings.population.seed) == (2, 7, 8)
    assert settings.ppo == config.ppo
    assert settings.evaluation == config.evaluation.model_copy(
        update={"references": ["controller"]}
    )
    assert settings.population.kwargs == {"g": 9.0} and settings.population.env == "Pendulum-v1"
    assert settings.federation.strategy == "fedavg"


def admits_text(kind):
    """True for all but numbers, booleans, None, fixed choices, and what is made of only those."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return False
    if origin is Annotated:
        return admits_text(parts[0])
    if parts:
        return any(admits_text(part) for part in parts if part is not ...)
    return kind not in (int, float, bool, type(None))


def test_no_setting_that_a_coordinator_sends_is_free_text():
    """Text could name a module or a file. A new setting of that kind must be kept back."""
    only_looked_up = {"population.context", "population.context_ranges"}  # in the site's own
    only_looked_up |= {f"logs.{name}" for name in ("observation", "action", "episode", "time")}
    only_looked_up |= {"logs.terminated", "safety.limits"}
    for key in set(shared.shared_keys()) - only_looked_up:
        kind = Config
        for part in key.split("."):
            kind = (get_args(kind) or [kind])[0].model_fields[part].annotation
        assert not admits_text(kind), key


@pytest.mark.parametrize(
    "kind",
    [Literal["a"] | str, list[Literal["a"] | Path], Annotated[Any, 1], dict[str, int], list, Draw],
)
def test_free_text_is_found_wherever_it_stands_in_a_type(kind):
    assert admits_text(kind)


def test_a_new_setting_stays_with_the_coordinator_until_it_is_tagged():
    class Grown(Config):
        hook: str = "os:getcwd"
        level: Shared[int] = 1

    assert set(tagged(Grown, Tag.SHARED)) - set(shared.shared_keys()) == {"level"}


@pytest.mark.parametrize(
    "settings",
    [
        {"population.env": "os:getcwd"},
        {"population": {"env": "os:getcwd"}},
        {"population.kwargs": {"g": 1}},
        {"federation.strategy": "os:getcwd"},
        {"import_path": "."},
        {"start_from": "."},
        {"preset": "hoppers"},
        {"federation.mode": "pooled"},
        {"ppo.steps": "many"},
    ],
)
def test_a_site_refuses_settings_that_are_not_the_coordinators(settings):
    with pytest.raises(BadInput, match="The coordinator's settings are refused"):
        received(**settings)


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"ppo.steps": 200_000}, "steps"),
        ({"evaluation.max_steps": 200_000}, "steps"),
        ({"ppo.epochs": 500}, "epochs"),
        ({"evaluation.episodes": 500}, "episodes"),
        ({"ppo.actor_hidden": [2048, 2048]}, "weights"),
        ({"ppo.actor_hidden": [4096], "ppo.steps": 100_000}, "activations"),
        (
            {"analysis.learner": "analysed", "analysis.width": 16_000, "ppo.steps": 9000},
            "activations",
        ),
    ],
)
def test_a_site_has_limits_that_only_it_can_raise(settings, limit):
    with pytest.raises(BadInput, match=f"add: --limit {limit}="):
        shared.check_limits(received(**settings), SPACES, shared.Limits())
    shared.check_limits(received(**settings), SPACES, shared.limits_from({limit: 10**9}))


def test_a_task_arrives_whole_with_any_further_arrays():
    sent = replace(TASK, weights=WEIGHTS | {"critics": np.ones((6, 4), np.float32)})
    task = wire.decode_task(wire.encode_task(sent), 1, SPACES, SIZES)
    assert (task.kind, task.round, task.client) == ("train", 3, 1)
    assert task.hyperparameters == {"beta": 0.25}
    np.testing.assert_equal((task.weights, task.steering), (sent.weights, STEERING))


@pytest.mark.parametrize(
    "change",
    [
        {"weights": {"actor": WEIGHTS["actor"]}},
        {"weights": WEIGHTS | {"actor": np.ones(6, np.float32)}},
        {"weights": WEIGHTS | {"actor": np.full(5, np.nan, np.float32)}},
        {"steering": {"actor": Steering(None, np.ones((5, 5), np.float32))}},
        {"statistics": None},
        {"statistics": Statistics.empty(4)},
    ],
)
def test_a_site_refuses_a_task_that_does_not_fit_its_networks(change):
    with pytest.raises(Malformed):
        wire.decode_task(wire.encode_task(replace(TASK, **change)), 1, SPACES, SIZES)


@given(st.data())
def test_a_damaged_report_is_refused_or_screened(data):
    report = Report("train", 3, 1, 9, WEIGHTS, Statistics.empty(3), {"kl": 0.1})
    body = bytearray(wire.encode_outcome(report, Config()))
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        outcome = wire.decode_outcome(bytes(body), TASK, Config())
    except Malformed:
        return
    reports, failures = screen([TASK], [outcome], Config(ppo={"steps": 9, "batch_size": 9}))
    assert len(reports) + len(failures) == 1


@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (Dict(a=Box(0, 1, ()), b=Tuple([Discrete(3, start=-1), Text(4)])), Discrete(2)),
        (OneOf([MultiBinary([2, 2]), Discrete(2)]), MultiBinary(3)),
        (MultiDiscrete([[2, 3], [4, 5]]), MultiDiscrete([2, 3], start=[1, -1])),
        (Box(0, 255, (4, 4), np.uint8), Box(-np.inf, 0.1, (2, 2), np.float64)),
        (Discrete(5), Box(0, 9, (1,), np.int32)),
    ],
)
def test_every_kind_of_space_crosses_unchanged(observation, action):
    spaces = describe(SimpleNamespace(observation_space=observation, action_space=action))
    assert decode_spaces(encode_spaces(spaces)) == spaces


@pytest.mark.parametrize(
    "change",
    [
        {"observation": {"kind": "Box", "shape": [10**6, 10**6]}},
        {"observation": {"kind": "Box", "shape": [-1, -3]}},
        {"observation": {"kind": "Box", "shape": [0]}},
        {"observation": {"kind": "Box", "shape": [3], "note": "more"}},
        {"observation": {"kind": "Dict", "keys": [], "parts": [SPACES.observation]}},
        {"observation": {"kind": "Discrete", "shape": [], "sizes": [2, 2], "starts": [0]}},
        {"action": SPACES.action | {"dtype": "object"}},
        {"action": SPACES.action | {"low": [3.0]}},
        {"action": SPACES.action | {"high": [float("nan")]}},
        {"action": SPACES.action | {"shape": [2]}},
    ],
)
def test_unsound_spaces_are_refused(change):
    with pytest.raises(Malformed):
        decode_spaces(encode_spaces(replace(SPACES, **change)))


def test_the_other_sides_words_cannot_forge_a_log_line():
    assert str(Refusal(400, "no\nError: \x1b[2J")) == "no Error:  [2J"


@pytest.fixture
def invitation(tmp_path):
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make_certificate(*files)
    sound = Invitation(
        url="https://127.0.0.1:1", token=TOKEN, certificate=checked_certificate(*files)
    )
    write_invitation(sound, 0, tmp_path / "0.toml")
    return tmp_path / "0.toml"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_invitation_survives_windows_and_an_indenting_mailer(invitation, encoding):
    sound = read_invitation(invitation)
    invitation.write_bytes(invitation.read_text().replace("\n", "\r\n  ").encode(encoding))
    assert read_invitation(invitation) == sound


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("https", "http", "url: it should have the form https"),
        (":1", ":99999", "url: "),
        (TOKEN, TOKEN[1:], "token: it should be 43"),
        ("token =", "tokn =", "token is missing"),
        ("MII", "MI", "certificate: it is cut short"),
        ("format_version = 1", "format_version = 2", "newer fedrac"),
        ('"', "“", "not TOML"),
    ],
)
def test_a_damaged_invitation_is_named_without_its_token(invitation, old, new, words):
    invitation.write_text(invitation.read_text().replace(old, new))
    with pytest.raises(BadInput, match=words) as caught:
        read_invitation(invitation)
    assert TOKEN[:20] not in str(caught.value)


def test_the_users_own_certificate_serves_unless_it_has_expired(world):
    run = world.serve(1, endpoint=issued_certificate(world.folder, 30))
    assert "PRIVATE" not in world.invitation(0).read_text()
    with (
        Link(read_invitation(world.invitation(0))) as link,
        pytest.raises(RunFailed, match="limit"),
    ):
        link.ask("/terms", most_bytes=10)
    world.light_site(0).ends()
    run.result(200)
    with pytest.raises(BadInput, match="expired"):
        world.serve(1, endpoint=issued_certificate(world.folder, -1)).result(200)


def test_serve_refuses_bad_input(tmp_path):
    with pytest.raises(BadInput, match="mode 'alone' is for simulations"):
        serve(small({"federation.mode": "alone"}), tmp_path / "run")
    with pytest.raises(BadInput, match="--certificate and --key together"):
        Endpoint(key=tmp_path)
    with pytest.raises(BadInput, match="--url is http://127"):
        Endpoint(url="http://127.0.0.1:1")
    with pytest.raises(BadInput, match="should be a PEM certificate and its key"):
        serve(small(), tmp_path / "run", Endpoint(certificate=tmp_path / "no", key=tmp_path / "no"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadInput, match="in use"):
        serve(small(), tmp_path / "run", Endpoint(port=taken.getsockname()[1]))


def test_a_coordinator_cannot_name_a_function_as_a_logs_reward():
    sent = json.loads(shared.encode_settings(Config(logs={"action": "u", "reward": "pay"}), 0))
    own = Config(population={"env": "Pendulum-v1"})
    assert shared.decode_settings(json.dumps(sent).encode(), own)[1].logs.reward == "pay"
    with pytest.raises(BadInput, match="malformed"):
        shared.decode_settings(json.dumps(sent | {"reward": "os:getcwd"}).encode(), own)
