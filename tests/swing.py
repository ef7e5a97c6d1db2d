"""The controller that released/release-2/controller-start names. It must never change."""


def damper():
    return lambda observation: [-0.5 * float(observation[2])]
