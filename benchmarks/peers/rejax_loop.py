"""Six rejax PPO clients under FedAvg, on the work of the mountain-cars preset.

Usage: rejax_loop.py vmap|map|loop ROUNDS. Takes turns as timing.py describes.
"""

import sys

import jax
import optax
from rejax import PPO

CLIENTS = 6

ppo = PPO.create(
    env="MountainCarContinuous-v0",
    agent_kwargs={"activation": "relu", "hidden_layer_sizes": (64, 64)},
    num_envs=1,
    num_steps=2048,
    num_minibatches=16,
    num_epochs=10,
    normalize_observations=True,
    normalize_rewards=True,
)


def make_client(key):
    """With SGD, as in the preset. It is also cheaper than rejax's own Adam."""
    state, sgd = ppo.init_state(key), optax.chain(optax.clip(10), optax.sgd(0.01))
    return state.replace(
        **{
            name: network.replace(tx=sgd, opt_state=sgd.init(network.params))
            for name, network in (("actor_ts", state.actor_ts), ("critic_ts", state.critic_ts))
        }
    )


@jax.jit
def average(states):
    def shared(network):
        mean = jax.tree.map(lambda w: w.mean(0, keepdims=True).repeat(CLIENTS, 0), network.params)
        return network.replace(params=mean)

    return states.replace(actor_ts=shared(states.actor_ts), critic_ts=shared(states.critic_ts))


@jax.jit
def train_one(states, client):
    trained = ppo.train_iteration(jax.tree.map(lambda leaf: leaf[client], states))
    return jax.tree.map(lambda leaf, new: leaf.at[client].set(new), states, trained)


def in_a_loop(states):
    for client in range(CLIENTS):
        states = train_one(states, client)
    return states


BATCHINGS = {
    "vmap": jax.jit(jax.vmap(ppo.train_iteration)),
    "map": jax.jit(lambda states: jax.lax.map(ppo.train_iteration, states)),
    "loop": in_a_loop,
}


def main(batching, rounds):
    states = jax.jit(jax.vmap(make_client))(jax.random.split(jax.random.PRNGKey(0), CLIENTS))
    for _ in range(rounds):
        states = jax.block_until_ready(average(BATCHINGS[batching](states)))
        print("round", flush=True)
        sys.stdin.readline()


main(sys.argv[1], int(sys.argv[2]))
