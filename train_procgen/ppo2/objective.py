"""The whole loss of a micro-batch, and its gradient."""

from collections.abc import Mapping
from dataclasses import dataclass

from train_procgen.config.algorithm import PPOConfig
from train_procgen.networks.policy import Output, Policy
from train_procgen.parallel.backend import tf
from train_procgen.ppo2.losses import Targets, ppo_loss
from train_procgen.ppo2.regularizers import Batch, Regularizer, term_of


@dataclass(frozen=True, eq=False)
class Objective:
    policy: Policy
    config: PPOConfig
    own_regularizers: Mapping[str, Regularizer]

    def gradient_part(
        self, frames: tf.Tensor, targets: Targets, cliprange: tf.Tensor, minibatch_size: tf.Tensor
    ) -> tf.Tensor:
        """A micro-batch's part of the flat buffer. The parts sum to the minibatch's buffer."""
        variables = list(self.policy.trainable.values())
        with tf.GradientTape() as tape:
            losses, stats = self._losses(frames, targets, cliprange)
            loss = tf.reduce_sum(losses) / minibatch_size
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        flat = [tf.reshape(gradient, [-1]) for gradient in gradients]
        return tf.concat([*flat, tf.reduce_sum(stats, axis=1) / minibatch_size], 0)

    def _losses(
        self, frames: tf.Tensor, old: Targets, cliprange: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        policy, config = self.policy, self.config

        def forward(frames: tf.Tensor) -> Output:
            return policy.outputs(frames, old.dropout_keys, old.states, old.masks)[0]

        new = forward(frames)
        losses, stats = ppo_loss(
            policy.distribution, new.logits, new.values, old, cliprange, config
        )
        batch = Batch(
            frames=frames,
            actions=old.actions,
            advantages=old.advantages,
            returns=old.returns,
            **new._asdict(),
            weights=policy.trainable,
            seeds=old.seeds,
            forward=forward,
            kl=policy.distribution.kl,
        )
        for name, weight in config.regularizers.items():
            term = term_of(name, self.own_regularizers, batch)
            losses, stats = losses + weight * term, tf.concat([stats, term[None]], 0)
        return losses, stats
