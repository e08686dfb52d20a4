"""The papers' losses, term by term, in float64 NumPy. They share no code with the learners.

Each takes the parameters `nets`, an unchanging copy `fixed` for what a paper holds constant inside a term, a batch,
and the random numbers that the learner drew.
"""

from itertools import permutations

import numpy as np
from scipy import special, stats

GAMMA = 0.9
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def mlp(network, *inputs):
    values = np.concatenate(inputs, axis=-1)
    for index in range(sum(name.startswith("layer") for name in network.params)):
        values = ACTIVATIONS[network.module.activation](values) if index else values
        layer = network.params[f"layer_{index}"]
        if norm := network.params.get(f"norm_{index}"):
            scores = (values - values.mean(-1, keepdims=True)) / np.sqrt(values.var(-1, keepdims=True) + 1e-6)
            values = scores * norm["scale"] + norm["bias"]
        values = values @ layer["kernel"] + layer["bias"]
    return values


def q(critic, observations, actions):
    return mlp(critic, observations, actions)[..., 0]


def lower(critics, observations, actions):
    return np.min([q(critic, observations, actions) for critic in critics], axis=0)


def targets(batch, next_values):
    return batch.rewards + GAMMA * (1 - batch.terminated) * next_values


def mean(batch, losses):
    return losses[batch.has_target == 1].mean()


def bellman(critics, batch, next_values):
    errors = (q(critic, batch.observations, batch.actions) - targets(batch, next_values) for critic in critics)
    return sum(mean(batch, error**2) for error in errors)


def bc_continuous(nets, fixed, batch, draws):
    return {"cloning_loss": np.mean((np.tanh(mlp(nets["network"], batch.observations)) - batch.actions) ** 2)}


def bc_discrete(nets, fixed, batch, draws):
    probabilities = special.softmax(mlp(nets["network"], batch.observations), axis=1)
    return {"cloning_loss": -np.log(probabilities[batch.actions == 1]).mean()}


def vae_bc(nets, fixed, batch, draws):
    centre, log_std = np.hsplit(mlp(nets["vae"].encoder, batch.observations, batch.actions), 2)
    decoded = np.tanh(mlp(nets["vae"].decoder, batch.observations, centre + np.exp(log_std) * draws[0]))
    cross_entropy = (np.log(2 * np.pi) + centre**2 + np.exp(log_std) ** 2) / 2
    kl = cross_entropy - np.log(2 * np.pi * np.e * np.exp(log_std) ** 2) / 2
    return {"reconstruction_loss": np.mean((decoded - batch.actions) ** 2), "kl": kl.mean()}


def ddpg(nets, fixed, batch, draws):
    (critic,), (target,) = nets["critics"], nets["target_critics"]
    next_actions = np.tanh(mlp(nets["target_actor"], batch.next_observations))
    return {
        "critic_loss": bellman([critic], batch, q(target, batch.next_observations, next_actions)),
        "decay": sum((array**2).sum() for layer in critic.params.values() for array in layer.values()) / 2,
        "actor_q": q(critic, batch.observations, np.tanh(mlp(nets["actor"], batch.observations))).mean(),
    }


def td3_bc(nets, fixed, batch, draws):
    next_actions = np.tanh(mlp(nets["target_actor"], batch.next_observations)) + np.clip(0.8 * draws[0], -0.9, 0.9)
    next_values = lower(nets["target_critics"], batch.next_observations, np.clip(next_actions, -1, 1))

    def values(nets):
        return q(nets["critics"][0], batch.observations, np.tanh(mlp(nets["actor"], batch.observations)))

    return {
        "critic_loss": bellman(nets["critics"], batch, next_values),
        "cloning_loss": np.mean((np.tanh(mlp(nets["actor"], batch.observations)) - batch.actions) ** 2),
        "relative_value": values(nets).mean() / np.abs(values(fixed)).mean(),
    }


td3_bc_three_normalised_critics = td3_bc


def bcq(nets, fixed, batch, draws):
    def proposed(perturbation, states, noise):
        generated = np.tanh(mlp(nets["vae"].decoder, states, np.clip(noise, -0.5, 0.5)))
        return np.clip(generated + 0.5 * np.tanh(mlp(perturbation, states, generated)), -1, 1)

    candidates = []
    for noise in draws[1].swapaxes(0, 1):
        actions = proposed(nets["target_perturbation"], batch.next_observations, noise)
        first, second = (q(critic, batch.next_observations, actions) for critic in nets["target_critics"])
        candidates.append(0.75 * np.minimum(first, second) + 0.25 * np.maximum(first, second))
    own = proposed(nets["perturbation"], batch.observations, draws[2])
    return vae_bc(nets, fixed, batch, draws) | {
        "critic_loss": bellman(nets["critics"], batch, np.max(candidates, axis=0)),
        "perturbed_q": q(nets["critics"][0], batch.observations, own).mean(),
    }


def discrete_bcq(nets, fixed, batch, draws):
    likelihoods = special.softmax(mlp(nets["classifier"], batch.next_observations), axis=1)
    likely = likelihoods / likelihoods.max(axis=1, keepdims=True) > 0.8
    values = mlp(nets["q"], batch.next_observations)
    choices = np.where(likely, values, -np.inf).argmax(axis=1)
    assert (choices != values.argmax(axis=1)).any(), "the threshold must change some choice"
    wanted = targets(batch, mlp(nets["target_q"], batch.next_observations)[np.arange(len(choices)), choices])
    logits = mlp(nets["classifier"], batch.observations)
    return {
        "critic_loss": mean(batch, (mlp(nets["q"], batch.observations)[batch.actions == 1] - wanted) ** 2) / 2,
        "cross_entropy": -special.log_softmax(logits, axis=1)[batch.actions == 1].mean(),
        "squared_logits": np.mean(logits**2),
    }


def fqi_discrete(nets, fixed, batch, draws):
    wanted = targets(batch, mlp(nets["frozen_q"], batch.next_observations).max(axis=1))
    return {"critic_loss": mean(batch, (mlp(nets["q"], batch.observations)[batch.actions == 1] - wanted) ** 2)}


def iql(nets, fixed, batch, draws):
    value, actor = nets["value"], nets["actor"]
    advantages = advantages_of(nets, batch)
    weights = np.exp(3 * advantages)
    assert weights.min() < 1 < 1.2 < weights.max(), "both sides of the expectile and of the cap must be in the batch"
    if hasattr(actor, "logits"):
        density = special.softmax(mlp(actor.logits, batch.observations), axis=1) ** batch.actions
    else:
        density = stats.norm.pdf(batch.actions, np.tanh(mlp(actor.mean, batch.observations)), np.exp(actor.log_std))
    return {
        "value_loss": mean(batch, np.abs(0.7 - (advantages < 0)) * advantages**2),
        "actor_loss": -mean(batch, np.minimum(weights, 1.2) * np.log(density.prod(axis=1))),
        "critic_loss": bellman(nets["critics"], batch, q_of_state(value, batch.next_observations)),
    }


iql_discrete = iql


def advantages_of(nets, batch):
    logged = lower(nets["target_critics"], batch.observations, batch.actions)
    return logged - q_of_state(nets["value"], batch.observations)


def q_of_state(network, observations):
    return mlp(network, observations)[:, 0]


def dqn_discrete(nets, fixed, batch, draws):
    wanted = targets(batch, mlp(nets["target_q"], batch.next_observations).max(axis=1))
    return {"critic_loss": mean(batch, (mlp(nets["q"], batch.observations)[batch.actions == 1] - wanted) ** 2)}


def dqn_continuous(nets, fixed, batch, draws):
    """Four bins in each of two dimensions."""
    following = np.hsplit(mlp(nets["target_q"], batch.next_observations), 2)
    wanted = targets(batch, (following[0].max(axis=1) + following[1].max(axis=1)) / 2)
    columns = np.digitize(batch.actions, [-0.5, 0, 0.5]) + np.array([0, 4])
    chosen = np.take_along_axis(mlp(nets["q"], batch.observations), columns, axis=1)
    return {"critic_loss": mean(batch, (chosen - wanted[:, None]) ** 2)}


def cql_discrete(nets, fixed, batch, draws):
    values, choices = mlp(nets["q"], batch.observations), mlp(nets["q"], batch.next_observations).argmax(axis=1)
    wanted = targets(batch, mlp(nets["target_q"], batch.next_observations)[np.arange(len(choices)), choices])
    return {
        "critic_loss": mean(batch, (values[batch.actions == 1] - wanted) ** 2) / 2,
        "penalty": mean(batch, np.log(np.exp(values).sum(axis=1)) - values[batch.actions == 1]),
    }


def squashed(actor, observations, noise):
    centre, log_std = np.split(mlp(actor, observations)[:, None], 2, axis=-1)
    inner = centre + np.exp(log_std) * noise
    return np.tanh(inner), (stats.norm.pdf(inner, centre, np.exp(log_std)) * np.cosh(inner) ** 2).prod(axis=-1)


def cql_continuous(nets, fixed, batch, draws):
    here_noise, next_noise, uniform, own_noise = draws
    here, here_density = squashed(nets["actor"], batch.observations, here_noise)
    there, there_density = squashed(nets["actor"], batch.next_observations, next_noise)
    actions = np.hstack([2 * uniform - 1, here, there])
    densities = np.hstack([np.full_like(here_density, 1 / 4), here_density, there_density])
    states = np.stack([batch.observations] * actions.shape[1], axis=1)
    gaps = (
        np.log((np.exp(q(critic, states, actions)) / densities).mean(axis=1))
        - q(critic, batch.observations, batch.actions)
        for critic in nets["critics"]
    )
    own, own_density = squashed(nets["actor"], batch.observations, own_noise)
    entropy = -np.log(own_density).mean()
    next_values = lower(nets["target_critics"], batch.next_observations, there[:, 0])
    return {
        "critic_loss": bellman(nets["critics"], batch, next_values),
        "penalty": sum(mean(batch, gap) for gap in gaps),
        "actor_q": lower(nets["critics"], batch.observations, own[:, 0]).mean(),
        "entropy_bonus": np.exp(nets["log_entropy_weight"]) * entropy,
        "entropy_gap": nets["log_entropy_weight"] * (entropy + 2),
    }


def rebrac(nets, fixed, batch, draws):
    """The batch is two whole episodes of 12 steps, in order."""
    noisy = np.tanh(mlp(nets["target_actor"], batch.next_observations)) + np.clip(0.8 * draws[0], -0.9, 0.9)
    next_actions = np.clip(noisy, -1, 1)
    distances = np.linalg.norm(next_actions - np.roll(batch.actions, -1, axis=0), axis=1) ** 2
    distances[[11, 23]] = 0
    next_values = lower(nets["target_critics"], batch.next_observations, next_actions) - 2 * distances

    def values(nets):
        return lower(nets["critics"], batch.observations, np.tanh(mlp(nets["actor"], batch.observations)))

    errors = np.tanh(mlp(nets["actor"], batch.observations)) - batch.actions
    return {
        "critic_loss": bellman(nets["critics"], batch, next_values),
        "cloning_loss": np.mean(np.linalg.norm(errors, axis=1) ** 2),
        "relative_value": values(nets).mean() / np.abs(values(fixed)).mean(),
    }


def edac(nets, fixed, batch, draws):
    next_noise, own_noise = draws
    following, next_density = squashed(nets["actor"], batch.next_observations, next_noise)
    weight, critics = np.exp(nets["log_entropy_weight"]), list(nets["critics"])
    next_values = lower(nets["target_critics"], batch.next_observations, following[:, 0])

    def direction(critic):
        """By complex steps, which are exact to rounding."""
        slopes = np.stack([q(critic, batch.observations, batch.actions + 1e-20j * axis).imag for axis in np.eye(2)], 1)
        return slopes / np.linalg.norm(slopes, axis=1, keepdims=True)

    cosines = [(first * second).sum(axis=1) for first, second in permutations(map(direction, critics), 2)]
    own, own_density = squashed(nets["actor"], batch.observations, own_noise)
    entropy = -np.log(own_density).mean()
    return {
        "critic_loss": bellman(critics, batch, next_values - weight * np.log(next_density[:, 0])),
        "similarity": sum(cosines).mean() / (len(critics) - 1),
        "actor_q": lower(critics, batch.observations, own[:, 0]).mean(),
        "entropy_bonus": weight * entropy,
        "entropy_gap": nets["log_entropy_weight"] * (entropy + 2),
    }


def fql(nets, fixed, batch, draws):
    start, times, next_noise, noise = draws
    predicted = mlp(nets["velocity"], batch.observations, start + times * (batch.actions - start), times)
    taught = noise
    for time in (0, 1 / 3, 2 / 3):
        taught = taught + mlp(nets["velocity"], batch.observations, taught, np.full_like(times, time)) / 3

    def values(critics, actor, observations, noise):
        return np.array([q(each, observations, np.clip(mlp(actor, observations, noise), -1, 1)) for each in critics])

    following = values(nets["target_critics"], nets["actor"], batch.next_observations, next_noise)
    own, held = (values(each["critics"], each["actor"], batch.observations, noise).mean(0) for each in (nets, fixed))
    return {
        "flow_loss": np.mean((predicted - (batch.actions - start)) ** 2),
        "critic_loss": bellman(nets["critics"], batch, 0.25 * following.min(axis=0) + 0.75 * following.mean(axis=0)),
        "distillation_loss": np.mean((mlp(nets["actor"], batch.observations, noise) - np.clip(taught, -1, 1)) ** 2),
        "relative_value": own.mean() / np.abs(held).mean(),
    }
