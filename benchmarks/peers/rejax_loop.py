"""Six rejax PPO clients under FedAvg, on Pendulum or the work of the mountain-cars preset.

Usage: rejax_loop.py cars|pendulum vmap|map|loop COPIES ROUNDS. Takes turns as timing.py describes.
A client's 2,048 steps are shared among COPIES environments.
"""

import sys
from functools import partial

import jax
import optax
from rejax import PPO

TASKS = {
    "cars": ("MountainCarContinuous-v0", optax.sgd(0.01)),
    "pendulum": ("Pendulum-v1", optax.adam(0.001)),
}
CLIENTS, STEPS = 6, 2048


def make_ppo(env_id, copies):
    return PPO.create(
        env=env_id,
        agent_kwargs={"activation": "relu", "hidden_layer_sizes": (64, 64)},
        num_envs=copies,
        num_steps=STEPS // copies,
        num_minibatches=16,
        num_epochs=10,
        normalize_observations=True,
        normalize_rewards=True,
    )


def make_client(ppo, optimizer, key):
    """rejax has no setting for the optimiser, so its own is swapped out."""
    state, clipped = ppo.init_state(key), optax.chain(optax.clip(10), optimizer)
    return state.replace(
        **{
            name: network.replace(tx=clipped, opt_state=clipped.init(network.params))
            for name, network in (("actor_ts", state.actor_ts), ("critic_ts", state.critic_ts))
        }
    )


@jax.jit
def average(states):
    def shared(network):
        mean = jax.tree.map(lambda w: w.mean(0, keepdims=True).repeat(CLIENTS, 0), network.params)
        return network.replace(params=mean)

    return states.replace(actor_ts=shared(states.actor_ts), critic_ts=shared(states.critic_ts))


def in_a_loop(train):
    @jax.jit
    def train_one(states, client):
        trained = train(jax.tree.map(lambda leaf: leaf[client], states))
        return jax.tree.map(lambda leaf, new: leaf.at[client].set(new), states, trained)

    def train_all(states):
        for client in range(CLIENTS):
            states = train_one(states, client)
        return states

    return train_all


BATCHINGS = {
    "vmap": lambda train: jax.jit(jax.vmap(train)),
    "map": lambda train: jax.jit(partial(jax.lax.map, train)),
    "loop": in_a_loop,
}


def main(task, batching, copies, rounds):
    env_id, optimizer = TASKS[task]
    ppo = make_ppo(env_id, copies)
    train_all = BATCHINGS[batching](ppo.train_iteration)
    keys = jax.random.split(jax.random.PRNGKey(0), CLIENTS)
    states = jax.jit(jax.vmap(partial(make_client, ppo, optimizer)))(keys)
    for _ in range(rounds):
        states = jax.block_until_ready(average(train_all(states)))
        print("round", flush=True)
        sys.stdin.readline()


main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
