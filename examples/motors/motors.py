"""Current control of DC motors from gym-electric-motor, and the PI controller to beat."""

import gym_electric_motor as gem
import gymnasium as gym

STEPS = 200


def motor(resistance=0.016, inductance=19e-6, flux=0.165):
    env = gem.make(
        "Cont-CC-PermExDc-v0",
        motor={"motor_parameter": {"r_a": resistance, "l_a": inductance, "psi_e": flux}},
        visualization=(),
    )
    return gym.wrappers.TimeLimit(env, STEPS)


def pi(gain=0.65, integral_gain=0.06):
    """One controller for the whole fleet. Its gains are the best of 48, on a model of them."""
    integral = 0.275  # the nominal motor's back EMF: 0.165 V·s × 100 rad/s, of 60 V

    def act(observation):
        nonlocal integral
        (_speed, _torque, current, *_), (reference,) = observation
        integral += integral_gain * (reference - current)
        return [gain * (reference - current) + integral]

    return act
