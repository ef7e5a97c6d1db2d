"""A learner with a third network, a client's state and a coordinator's memory, in NumPy alone.

All three networks are linear. The actor follows REINFORCE, against the critic. The critic and the
"model", which predicts the next observation, learn from the client's last few rollouts.
"""

import numpy as np

import fedrac

KEPT_STEPS = 300


class Replaying(fedrac.Learner):
    metrics = {"actor": ("advantage_rms",), "model": ("remembered",)}  # noqa: RUF012
    required_metrics = ("advantage_rms",)
    keeps_client_state = True

    def __init__(self, config, spaces):
        super().__init__(config, spaces)
        self.networks = {
            "actor": self.layout_for(1, [], stds=1),
            "critic": self.layout_for(1, []),
            "model": self.layout_for(spaces.observation_size, []),
        }
        self.layouts = {name: layout.parts for name, layout in self.networks.items()}

    def initial_weights(self, rng):
        return {name: each.initial_weights(rng, 0.01, 0.3) for name, each in self.networks.items()}

    def acting_network(self, actor, rounds_done):
        return self.networks["actor"].unpack(actor)

    def begin_update(self, this_round):
        return Update(self.networks, this_round)

    def hyperparameters(self, memory, client):
        return {"scale": float(memory.get("scale", 1))}

    def after_round(self, memory, metrics):
        return {"scale": np.array(metrics.aggregate("advantage_rms", power=2))}


class Update(fedrac.LocalUpdate):
    def __init__(self, networks, this_round):
        self.networks, self.round, self.steps = networks, this_round, this_round.rollout.steps
        self.replay = {}
        for name in ("observations", "rewards", "next_observations"):
            new = getattr(self.steps, name)
            old = this_round.client_state.get(name, new[:0])
            self.replay[name] = np.concatenate([old, new])[-KEPT_STEPS:]

    def fit(self, network, start, teachers, steering, exchange):
        if network == "actor":
            return self.fit_actor(start, teachers["critic"])
        replay = self.replay
        targets = replay["rewards"][:, None] if network == "critic" else replay["next_observations"]
        errors = targets - self.networks[network].unpack(start)(replay["observations"])
        fitted = start + 0.5 * gradient(errors, replay["observations"])
        return fitted, {"remembered": len(targets)} if network == "model" else {}

    def fit_actor(self, start, critic):
        seen, actor = self.steps.observations, self.networks["actor"].unpack(start)
        advantages = self.steps.rewards[:, None] - self.networks["critic"].unpack(critic)(seen)
        pulls = (
            advantages
            / self.round.hyperparameters["scale"]
            * (self.steps.raw_actions - actor(seen))
        )
        fitted = start + 0.5 * np.append(gradient(pulls, seen), 0)
        return fitted, {"advantage_rms": float(np.sqrt(np.mean(advantages**2)))}

    def client_state(self):
        return self.replay


def gradient(pulls, inputs):
    """Return the mean pull on a linear network's weights and biases, as a flat vector."""
    return np.append(pulls.T @ inputs, pulls.sum(0)) / len(inputs)
