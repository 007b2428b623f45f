"""Parallelised Q-network (Gallici et al., arXiv 2407.04811): --algorithm pqn:PQN

Q-learning from on-policy rollouts, without a replay buffer or a target network. The network's
logits are the Q values. The authors' networks have layer normalization, as layer_norm.py's has.
"""

import numpy as np
import tensorflow as tf

from train_procgen import Algorithm, EnvWrapper, option


class PQN(Algorithm):
    pqn_epsilon = option(0.05, "the final probability of a uniform action", low=0, high=1)
    pqn_decay_steps = option(50_000, "a learner's steps over which epsilon falls from 1", low=1)

    defaults = dict(noptepochs=2, gamma=0.99, lam=0.65, max_grad_norm=10.0)
    needs = ("logits",)
    greedy = True

    def setup(self):
        self.learner = self.add_learner("policy", self.loss)
        self.state["steps"] = 0

    def epsilon(self):
        return max(self.pqn_epsilon, 1 - self.state["steps"] / self.pqn_decay_steps)

    def wrap_env(self, env, rng):
        return Explore(env, rng, self.epsilon)

    def advantages(self, rollout):
        """The returns of Q(lambda), which look ahead along the rollout until an episode ends."""
        gamma, lam, best = self.config.gamma, self.config.lam, rollout["next_logits"].max(axis=2)
        returns, later = np.empty_like(best), best[:, -1]
        for t in reversed(range(best.shape[1])):
            ahead = ~rollout["dones"][:, t] * (lam * later + (1 - lam) * best[:, t])
            later = returns[:, t] = rollout["rewards"][:, t] + gamma * ahead
        return {"returns": returns, "advantages": returns - rollout["logits"].max(axis=2)}

    def loss(self, outputs, batch):
        q = tf.gather(outputs.logits, batch["actions"], batch_dims=1)
        loss = tf.square(q - batch["returns"]) / 2
        return {"loss": loss, "q_loss": loss, "q": q}

    def update(self, rollout):
        config, columns = self.config, {"pqn/epsilon": self.epsilon()}
        self.state["steps"] += rollout["dones"].size
        return columns | self.learner.fit(
            rollout,
            epochs=config.noptepochs,
            minibatches=config.nminibatches,
            lr=self.current("lr"),
        )


class Explore(EnvWrapper):
    """Turns Q values into the logits of the epsilon-greedy policy."""

    def __init__(self, env, rng, epsilon):
        super().__init__(env, rng)
        self.epsilon = epsilon

    def logits(self, logits):
        epsilon, count = self.epsilon(), logits.shape[1]
        is_best = np.arange(count) == logits.argmax(axis=1, keepdims=True)
        return np.log((1 - epsilon) * is_best + epsilon / count + 1e-30)
