"""A recurrent network, added as a user would add it."""

import numpy as np

import fedrac


class Elman(fedrac.Network):
    def shapes(self):
        size = self.hidden[0]
        return {"in": (self.inputs, size), "again": (size, size), "out": (size, self.outputs)}

    def initial_weights(self, rng, output_gain):
        weights = {name: rng.normal(size=s) / s[0] ** 0.5 for name, s in self.shapes().items()}
        return weights | {"out": output_gain * weights["out"]}

    def initial_state(self, copies):
        return np.zeros((copies, self.hidden[0]), np.float32)

    def apply(self, weights, state, inputs, resets):
        xp = inputs.__array_namespace__()
        state = xp.where(resets[:, None], 0, state)
        state = xp.tanh(inputs @ weights["in"] + state @ weights["again"])
        return state @ weights["out"], state
