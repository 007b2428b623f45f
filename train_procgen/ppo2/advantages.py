"""Advantage estimation and its diagnostics, as pure functions of NumPy arrays."""

import numpy as np

from train_procgen.arrays import Array


def generalised_advantages(
    rewards: Array, values: Array, ended: Array, gamma: float, lam: float
) -> Array:
    """GAE (Schulman et al., arXiv 1506.02438), as [step, game].

        delta[t]     = rewards[t] + gamma * values[t + 1] - values[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]

    `rewards[t]` and `ended[t]` follow from the action at step t; where the episode ended, both
    terms in t + 1 are dropped. `values` has one more row, for the frame after the last step.
    """
    advantages = np.empty(rewards.shape, np.float32)
    running = np.zeros(rewards.shape[1])
    for t in reversed(range(len(rewards))):
        discount = gamma * ~ended[t]
        delta = rewards[t] + discount * values[t + 1] - values[t]
        advantages[t] = running = delta + discount * lam * running
    return advantages


def standardise(advantages: Array) -> Array:
    result: Array = (advantages - advantages.mean()) / (advantages.std() + np.float32(1e-8))
    return result


def explained_variance(values: Array, returns: Array) -> float:
    """1 - Var(returns - values) / Var(returns); nan if the returns do not vary."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else float("nan")
