import os
import sys
from pathlib import Path

import libsumo
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from PIL import ImageColor

from fedrac.core.errors import BadInput
from fedrac.envs.driving import Driving, pictures, simulator
from fedrac.envs.driving.maps import find_maps


def drive(env, pedals, seed=0):
    """Observations and rewards until the pedals or the episode end, and the last step's rest."""
    env.reset(seed=seed)
    observations, rewards = [], []
    for pedal in pedals:
        observation, reward, terminated, truncated, info = env.step(np.float32([pedal]))
        assert observation in env.observation_space
        observations.append(observation)
        rewards.append(reward)
        if terminated or truncated:
            break
    return np.array(observations), rewards, (terminated, truncated, info)


@pytest.mark.filterwarnings("ignore:.*not having a spec")
@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
def test_passes_gymnasiums_checker(town):
    with Driving(town, render_mode="rgb_array") as env:
        check_env(env)


@pytest.mark.parametrize(
    ("settings", "speeds"),
    [
        ({"car": "weak"}, [0.5, 1, 1.25, 0.5, 0, 0]),
        ({"car": "strong"}, [1.5, 3, 3.75, 1.5, 0, 0]),
        ({"acceleration": 4, "braking": 2}, [2, 4, 5, 4, 3, 2]),
    ],
)
def test_the_pedal_gives_the_cars_rates_and_a_stopped_car_stays_stopped(wake, settings, speeds):
    with Driving(wake, other_cars=0, **settings) as env:
        observations, rewards, _ = drive(env, [1, 7, 0.5, -1, -1, -1])
    assert observations[:, 0] == pytest.approx(speeds)
    assert rewards == pytest.approx([speed / 10 for speed in speeds])


def test_the_reward_peaks_at_the_target_and_the_car_at_its_top_speed(wake):
    with Driving(wake, "strong", other_cars=0, target_speed=3, top_speed=7) as env:
        observations, rewards, _ = drive(env, [1] * 6)
    assert rewards == pytest.approx([0.5, 1, 0.5, 0, 0, 0])
    assert observations[-1] == pytest.approx([7, 0, 100, 0, 100, 7])


def test_a_queue_forms_behind_a_parked_car(wake):
    with Driving(wake, other_cars=1) as env:
        observations, _, ending = drive(env, [-1] * 300)
    assert len(observations) == 256
    assert ending == (False, True, {"tally": {"collisions": 0}})
    speed, _, gap_ahead, relative_behind, gap_behind, _ = observations[-1]
    assert (speed, gap_ahead) == (0, 100)
    assert (relative_behind, gap_behind) == pytest.approx((0, 2.5), abs=0.05)
    assert observations[:, 3].max() > 5  # it came up faster than the parked car


def test_full_throttle_crashes_only_without_safeguards(wake):
    with Driving(wake, "strong") as env:
        assert drive(env, [1] * 256)[2] == (False, True, {"tally": {"collisions": 0}})
    with Driving(wake, "strong", safeguards=False) as env:
        observations, _, ending = drive(env, [1] * 256)
        assert ending == (True, False, {"tally": {"collisions": 1}})
        _, relative_ahead, gap_ahead, *_ = observations[-2]
        assert relative_ahead < 0 and gap_ahead < 5
        with pytest.raises(ResetNeeded, match="ended"):
            env.step([0.0])


def test_an_episode_depends_on_its_seed_and_not_on_what_ran_before(town, wake):
    pedals = np.random.default_rng(0).uniform(-0.5, 1, 100)
    with Driving(town) as env:
        alone = drive(env, pedals, seed=1)[0]
    with Driving(town) as env, Driving(wake, "strong", safeguards=False) as other:
        assert not np.array_equal(drive(env, pedals, seed=2)[0], alone)
        drive(other, pedals)
        assert np.array_equal(drive(env, pedals, seed=1)[0], alone)


def test_a_displaced_environment_says_so_and_leaves_the_other_running(town, wake):
    with Driving(town) as first, Driving(wake, other_cars=0) as second:
        first.reset(seed=0)
        second.reset(seed=0)
        with pytest.raises(ResetNeeded, match="one simulation in a process"):
            first.step([1.0])
        first.close()
        assert second.step([1.0])[0][0] == 0.5


def test_every_map_keeps_all_its_cars_on_the_road_in_silence(town, capfd):
    for path in find_maps(Path(os.environ.get("FEDRAC_TEST_MAPS") or town.parent)):
        with Driving(path, "strong") as env:
            env.reset(seed=0)
            assert libsumo.vehicle.getIDCount() == 21, path
            _, rewards, _ = drive(env, [1] * 256)
            assert libsumo.vehicle.getIDCount() == 21, path
            assert sum(rewards) > 50, path
    assert capfd.readouterr() == ("", "")


def test_a_frame_shows_the_learning_car_on_a_road_among_traffic(wake):
    with Driving(wake, render_mode="rgb_array") as env:
        env.reset(seed=0)
        frame = env.render()
    assert (frame.shape, frame.dtype) == ((480, 480, 3), np.uint8)

    def shows(pixels, colour):
        return (pixels == ImageColor.getrgb(colour)).all(axis=-1).any()

    middle = frame[225:255, 225:255]
    assert shows(middle, pictures.LEARNER) and shows(middle, pictures.ROAD)
    assert shows(frame, pictures.TRAFFIC)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"car": "fast"}, "car is 'fast'.*'weak' or 'strong'"),
        ({"side": "middle"}, "side is 'middle'.*'left' or 'right'"),
        ({"target_speed": 50}, "raise top_speed"),
        ({"target_speed": float("nan")}, "target_speed is nan"),
        ({"braking": -1.5}, "braking is -1.5"),
        ({"other_cars": 2.5}, "other_cars is 2.5"),
        ({"safeguards": "maybe"}, "safeguards is 'maybe'"),
        ({"render_mode": "human"}, "'rgb_array'"),
        ({"other_cars": 30}, r"wake\.osm: the map is too small for 31 cars.*hold 24"),
    ],
)
def test_a_bad_setting_is_named(wake, settings, message):
    with pytest.raises(BadInput, match=message):
        Driving(wake, **settings)


def test_a_missing_extra_gets_the_command_that_installs_it(town, monkeypatch):
    simulator.libsumo.cache_clear()
    monkeypatch.setitem(sys.modules, "libsumo", None)
    with pytest.raises(BadInput, match=r"pip install .*\[sumo\]"):
        Driving(town)


def test_a_missing_system_library_gets_the_command_that_installs_it(town, tmp_path, monkeypatch):
    (tmp_path / "libsumo.py").write_text("raise ImportError('libGL.so.1: cannot open')")
    simulator.libsumo.cache_clear()
    monkeypatch.delitem(sys.modules, "libsumo")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BadInput, match=r"libGL\.so\.1.*apt-get install libgl1"):
        Driving(town)
