"""Gymnasium's robots, with every body's mass and inertia scaled."""

import gymnasium as gym


def robot(name, mass=1.0):
    env = gym.make(name, disable_env_checker=True)
    model = env.unwrapped.model
    model.body_mass[:] *= mass
    model.body_inertia[:] *= mass
    return env
