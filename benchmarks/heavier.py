"""Gymnasium's robots, with every body's mass and inertia scaled."""

import gymnasium as gym
import mujoco

mujoco.set_mju_user_warning(lambda message: None)  # that Gymnasium's own files are deprecated


def cheetah(mass=1.0):
    return _scaled("HalfCheetah-v5", mass)


def hopper(mass=1.0):
    return _scaled("Hopper-v5", mass)


def _scaled(name, mass):
    env = gym.make(name, disable_env_checker=True)
    model = env.unwrapped.model
    model.body_mass[:] *= mass
    model.body_inertia[:] *= mass
    return env
