"""Record one episode to a video file, with no display. Call it in a process of its own."""

import ctypes.util
import os
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.config import Config
from fedrac.core.errors import BadInput, import_extra
from fedrac.core.files import replacing
from fedrac.evaluation.client import evaluation_episodes
from fedrac.models.policy import Policy, with_context
from fedrac.population.arguments import environment_arguments
from fedrac.population.clients import Params
from fedrac.population.context import context_of
from fedrac.population.factory import argument_names
from fedrac.rollouts.controlled import open_with_arguments
from fedrac.rollouts.gym_simulator import GymSimulator

MAX_FRAMES = 3000
OWN_PALETTE = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "macro_block_size": 2, "output_params": ["-f", "mp4"]},
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "macro_block_size": 1,
        "output_params": ["-f", "gif", "-filter_complex", OWN_PALETTE],
    },
}
HEADLESS_GL = {"osmesa": "OSMesa", "egl": "EGL"}  # MuJoCo's name, and the library's


class _Camera:
    """Stands in for a simulator's machine, and films the environment after each step."""

    def __init__(self, simulator: GymSimulator, film: Callable[[np.ndarray], object]) -> None:
        self._machine = simulator.machine
        self._env = simulator.env
        self._film = film

    def step(self, action: Any) -> Any:
        result = self._machine.step(action)
        self._film(_frame(self._env))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._machine, name)


def record(config: Config, client: int, params: Params, policy: Policy, path: Path) -> None:
    """Film the client's first evaluation episode, or its first MAX_FRAMES steps, to `path`."""
    _go_headless()
    path = path.absolute()  # the environment may move to another directory
    policy = with_context(policy, context_of(config, policy.needs, params))
    known, takes_others = argument_names(config)
    if not (takes_others or "render_mode" in known):
        raise BadInput('--video needs an environment that takes render_mode="rgb_array".')
    arguments = environment_arguments(config, params) | {"render_mode": "rgb_array"}
    seed, rng = next(evaluation_episodes(config, client))
    simulator = open_with_arguments(config, client, params, arguments, policy.spaces.uncorrected)
    with closing(simulator), replacing(path) as scratch:
        simulator.reset(seed)
        with closing(_encoder(simulator.env, scratch, path.suffix.lower())) as encoder:
            simulator.machine = _Camera(simulator, encoder.send)
            simulator.play(policy, seed, min(config.evaluation.max_steps, MAX_FRAMES), rng)
        if not (scratch.exists() and scratch.stat().st_size):
            raise OSError("ffmpeg wrote nothing")


def _encoder(env: gym.Env, path: Path, suffix: str) -> Any:
    height, width, _ = _frame(env).shape
    encoder = import_extra("imageio_ffmpeg", "video").write_frames(
        str(path.resolve()),
        (width, height),
        fps=env.metadata.get("render_fps") or 30,
        ffmpeg_log_level="error",
        **ENCODINGS[suffix],
    )
    encoder.send(None)
    return encoder


def _frame(env: gym.Env) -> np.ndarray:
    try:
        frame = env.render()
    except gym.error.DependencyNotInstalled:
        import_extra("pygame", "video")
        raise
    except Exception as error:
        if "mujoco" in sys.modules and _needs_gl():
            raise BadInput(
                "MuJoCo needs OSMesa or EGL to draw without a display. "
                "On Debian or Ubuntu: apt-get install libosmesa6"
            ) from error
        raise
    if frame is None:
        raise BadInput("--video needs an environment whose render() returns a picture.")
    return np.ascontiguousarray(np.asarray(frame)[..., :3], np.uint8)


def _go_headless() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    for name, library in HEADLESS_GL.items():
        if _needs_gl() and ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = name


def _needs_gl() -> bool:
    return sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "MUJOCO_GL"}
