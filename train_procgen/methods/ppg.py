"""Phasic Policy Gradient (Cobbe et al., arXiv 2009.04416), as its authors' code computes it.

The policy phase is PPO with one epoch, and with a value that does not train the policy's features.
After every `ppg_policy_iterations` rollouts, the auxiliary phase fits those features to the
returns, while a KL term holds the policy where it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from train_procgen.methods.base import option
from train_procgen.methods.ppo2 import PPO2, gae
from train_procgen.runtime.backend import tf

if TYPE_CHECKING:
    from train_procgen.arrays import Array, Batch, Metrics, State
    from train_procgen.core.learner import Terms
    from train_procgen.networks.network import Outputs


class PPG(PPO2):
    """docs/hooks.md lists the members that a subclass may override."""

    ppg_architecture: str = option(
        "dual",
        "dual gives the value a trunk of its own; detach lets it read the policy's features; "
        "shared lets it train them too, and has no auxiliary head",
        choices=("dual", "detach", "shared"),
    )
    ppg_policy_iterations: int = option(32, "rollouts between auxiliary phases", low=1)
    ppg_aux_epochs: int = option(6, "epochs of each auxiliary phase", low=1)
    ppg_aux_envs: int = option(4, "environments per auxiliary minibatch", low=1)
    ppg_aux_lr: float = option(5e-4, "the learning rate of the auxiliary phase", low=0)
    ppg_beta_clone: float = option(1.0, "the weight of the auxiliary phase's KL term", low=0)

    defaults = dict(nsteps=256, nminibatches=8, noptepochs=1, lr=5e-4, gamma=0.999, ent_coef=0.01)
    defaults |= dict(vf_coef=1.0, clip_vf=False, max_grad_norm=None, optimizer="torch_adam")
    unsupported = ("lstm", "policy_loss", "standardize_advantages", "target_kl")
    buffer_entries = ("returns", "dropout_keys")
    optimizer_epsilon = 1e-8

    @property
    def value_network(self) -> str:
        return {"dual": "separate", "detach": "detached", "shared": "shared"}[self.ppg_architecture]

    @property
    def buffer_size(self) -> int:
        return self.ppg_policy_iterations

    def check(self) -> None:
        if self.config.num_envs % self.config.nminibatches:
            raise ValueError(
                "its minibatches are whole environments, so --nminibatches must divide --num_envs"
            )

    def setup(self) -> None:
        if self.ppg_architecture != "shared":
            head = tf.keras.layers.Dense(1)
            self.aux_value = self.add_layer("aux", head, [self.network.latent_size])
        for name, variable in self.network.variables.items():
            if norm := self.initial_norm(name):
                weights = self.rng.uniform(-1, 1, variable.shape)
                norms = np.linalg.norm(weights.reshape(-1, weights.shape[-1]), axis=0)
                variable.assign(np.float32(weights * norm / norms))
        epsilon = self.optimizer_epsilon
        self.learner = self.add_learner("policy", self.loss, addons=True, epsilon=epsilon)
        trained = self.learner.variables
        self.aux_learner = self.add_learner("aux", self.aux_loss, trained, epsilon=epsilon)
        self.logits_of = self.compile(lambda outputs, _: outputs.logits)
        self.state.update(mean=0.0, variance=1.0, count=1e-4, aux_metrics={})
        self.env_state.update(returns=np.zeros(self.config.num_envs), phase=None)

    def initial_norm(self, name: str) -> float | None:
        """The norm of each output unit's initial weights. Other trunks keep their own."""
        layer, _, kind = name.removeprefix("value/").rpartition("/")
        if layer.startswith("layer_") and kind == "kernel":
            stages, index = len(self.config.depths), int(layer.removeprefix("layer_"))
            return 1.4 if index == 5 * stages else (2 * stages) ** -0.25 if index % 5 else 1.0
        return 0.1 if name in ("pi/w", "vf/w", "parts/aux_0/kernel") else None

    def advantages(self, rollout: Batch) -> Batch:
        rewards = self.scale_rewards(rollout) if self.config.scale_rewards else rollout["rewards"]
        return gae(rollout | {"rewards": rewards}, self.config.gamma, self.config.lam)

    def scale_rewards(self, rollout: Batch) -> Array:
        """Divide by the discounted return's running deviation, which all ranks update at once."""
        state, returns = self.state, np.empty(rollout["rewards"].shape)
        for t, (rewards, dones) in enumerate(
            zip(rollout["rewards"].T, rollout["dones"].T, strict=True)
        ):
            returns[:, t] = self.config.reward_gamma * self.env_state["returns"] + rewards
            self.env_state["returns"] = returns[:, t] * ~dones
        ranks = self.gather((returns.mean(), returns.var()))
        (mean, variance), count = np.mean(ranks, axis=0), returns.size * len(ranks)
        share, shift = count / (state["count"] + count), mean - state["mean"]
        state["variance"] = (1 - share) * (state["variance"] + share * shift**2) + share * variance
        state["mean"], state["count"] = state["mean"] + share * shift, state["count"] + count
        scaled: Array = rollout["rewards"] / np.sqrt(state["variance"] + 1e-8)
        return scaled.clip(-10, 10)

    def standardize(self, rollout: Batch) -> Batch:
        """Normalize the advantages of the whole rollout, over all ranks."""
        advantages = rollout["advantages"].astype(np.float64)
        mean, square = np.mean(self.gather((advantages.mean(), np.square(advantages).mean())), 0)
        deviation = np.sqrt(max(square - mean**2, 0))
        return rollout | {"advantages": np.float32((advantages - mean) / (deviation + 1e-8))}

    def update(self, rollout: Batch) -> Metrics:
        """The policy phase. It also logs the auxiliary phase that came before its rollout."""
        aux_metrics, self.state["aux_metrics"] = self.state["aux_metrics"], {}
        batch = self.standardize(rollout) | {n: self.current(n) for n in ("cliprange", "ent_coef")}
        return self.update_policy(batch) | dict(aux_metrics)

    def update_policy(self, batch: Batch) -> Metrics:
        """Train on a standardized rollout that has the loss's scalars."""
        epochs, minibatches = self.config.noptepochs, self.config.nminibatches
        return self.learner.fit(
            batch, epochs=epochs, minibatches=minibatches, lr=self.current("lr"), whole_envs=True
        )

    def extra_phase(self) -> Iterator[tuple[int, int]]:
        """The auxiliary phase. A sequence is one environment's part of one rollout."""
        if len(self.buffer) < self.buffer_size:
            return
        envs, size = self.config.num_envs, self.ppg_aux_envs
        per_epoch = -(-len(self.buffer) * envs // size)
        steps = self.ppg_aux_epochs * per_epoch
        # A checkpoint holds the old policy's weights, which are far smaller than its logits.
        first: State = {"step": 0, "weights": self.network.get_weights(), "means": {}}
        phase = self.env_state["phase"] = self.env_state["phase"] or first
        rollouts = []
        for rollout in self.buffer:
            yield phase["step"], steps
            with self.network.using_weights(phase["weights"]):
                rollouts.append(rollout | {"old_logits": self.logits_of(rollout)})
        while phase["step"] < steps:
            if not (place := phase["step"] % per_epoch):
                phase["order"] = self.rng.permutation(len(rollouts) * envs)
            chosen = [divmod(n, envs) for n in phase["order"][place * size :][:size]]
            minibatch = {
                k: np.concatenate([rollouts[r][k][e] for r, e in chosen]) for k in rollouts[0]
            }
            for name, value in self.aux_learner.step(minibatch, lr=self.ppg_aux_lr).items():
                phase["means"][name] = phase["means"].get(name, 0) + value / steps
            phase["step"] += 1
            yield phase["step"], steps
        self.state["aux_metrics"], self.env_state["phase"] = phase["means"], None
        self.buffer.clear()

    def aux_loss(self, outputs: Outputs, batch: Batch) -> Terms:
        kl = outputs.kl_from(batch["old_logits"])
        terms, loss = {"aux_kl": kl}, self.ppg_beta_clone * kl
        if self.ppg_architecture != "shared":
            error = self.aux_value(outputs.latent)[:, 0] - batch["returns"]
            terms["aux_head_loss"] = tf.square(error) / 2
            loss += terms["aux_head_loss"]
        value_loss = tf.square(outputs.values - batch["returns"]) / 2
        return {"loss": loss + value_loss, **terms, "aux_value_loss": value_loss}
