"""Server momentum: the coordinator keeps moving the way that recent rounds have moved."""

import fedrac


class Momentum(fedrac.FedAvg):
    decay = 0.5

    def aggregate(self, weights, updates, memory):
        mean, _ = super().aggregate(weights, updates, memory)
        velocity = self.decay * memory.get("velocity", 0) + (mean - weights)
        return weights + velocity, {"velocity": velocity}
