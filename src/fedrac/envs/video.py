"""Record one episode to a video file, with no display. Call it in a process of its own."""

import ctypes.util
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym

from fedrac.config import Config
from fedrac.envs.factory import argument_names, make_env
from fedrac.envs.population import Params
from fedrac.envs.rollout import GymSimulator
from fedrac.errors import BadInput, import_extra
from fedrac.files import replacing
from fedrac.policy import Policy
from fedrac.seeds import generator, reset_seed

MAX_FRAMES = 3000
HEADLESS_GL = {"osmesa": "OSMesa", "egl": "EGL"}  # MuJoCo's name, and the library's


class _Camera(gym.Wrapper):
    def __init__(self, env: gym.Env, writer: Any) -> None:
        super().__init__(env)
        self.writer = writer

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.writer.append_data(_frame(self.env))
        return result


def record(config: Config, client: int, params: Params, policy: Policy, path: Path) -> None:
    """The client's first evaluation episode, or its first MAX_FRAMES steps."""
    _go_headless()
    import_extra("imageio_ffmpeg", "video")
    imageio = import_extra("imageio.v2", "video")
    known, takes_others = argument_names(config)
    if not (takes_others or "render_mode" in known):
        raise BadInput('--video needs an environment that takes render_mode="rgb_array".')
    env = make_env(config, config.population.kwargs | params | {"render_mode": "rgb_array"})
    env.reset(seed=0)
    _frame(env)
    rate = env.metadata.get("render_fps") or 30
    options: dict[str, Any] = {"codec": "gif", "pixelformat": "rgb8", "quality": None}
    if path.suffix.lower() == ".mp4":
        options = {"codec": "libx264"}
    with replacing(path) as scratch:
        # ffmpeg picks the container by the file's ending.
        named = scratch.with_suffix(path.suffix.lower())
        try:
            with imageio.get_writer(
                named, "FFMPEG", fps=rate, macro_block_size=2, ffmpeg_log_level="error", **options
            ) as writer:
                rng = generator(config.seed, "evaluation noise", 0, client)
                GymSimulator(_Camera(env, writer), config.population.timeout).play(
                    policy,
                    reset_seed(config.seed, "evaluation", 0, client),
                    min(config.evaluation.max_steps, MAX_FRAMES),
                    rng if config.evaluation.sample else None,
                )
            named.replace(scratch)
        finally:
            named.unlink(missing_ok=True)
            env.close()


def _frame(env: gym.Env) -> Any:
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
    return frame


def _go_headless() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    for name, library in HEADLESS_GL.items():
        if _needs_gl() and ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = name


def _needs_gl() -> bool:
    return sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "MUJOCO_GL"}
