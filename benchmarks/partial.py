"""Environments that hide a part of their state, or show it only in pixels."""

import gymnasium as gym


def _seeing(env, readings):
    space = env.observation_space
    narrower = gym.spaces.Box(space.low[readings], space.high[readings])
    return gym.wrappers.TransformObservation(env, lambda seen: seen[readings], narrower)


def pendulum():
    """Without its angular velocity."""
    return _seeing(gym.make("Pendulum-v1"), [0, 1])


def cart_pole():
    """Without either velocity."""
    return _seeing(gym.make("CartPole-v1"), [0, 2])


def room():
    """MiniGrid's empty room with a random start, as 56 × 56 pixels of what lies ahead."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make("MiniGrid-Empty-Random-6x6-v0")))
