"""HL-Gauss (Farebrother et al., arXiv 2403.03950): --algorithm hl_gauss:HLGauss

The value is a distribution over bins. It is trained by cross-entropy toward a Gaussian around the
return. `outputs.values` is its mean, so acting, advantages and evaluation need no change.
"""

import numpy as np
import tensorflow as tf

from train_procgen import PPO2, option, policy_terms


class HLGauss(PPO2):
    hl_bins = option(51, "the number of bins", low=2)
    hl_limit = option(10.0, "the bins' centers reach from minus this to plus this", low=1e-6)
    hl_sigma = option(0.75, "the Gaussian's standard deviation, in bins", low=1e-6)
    unsupported = ("clip_vf", "policy_loss")

    @property
    def value_support(self):
        return np.linspace(-self.hl_limit, self.hl_limit, self.hl_bins)

    def targets(self, returns):
        """The share of each return's Gaussian that falls in each bin, as [sample, bin]."""
        width = 2 * self.hl_limit / (self.hl_bins - 1)
        edges = np.float32([*(self.value_support - width / 2), self.hl_limit + width / 2])
        centers = tf.clip_by_value(returns, -self.hl_limit, self.hl_limit)[:, None]
        below = tf.math.erf((edges - centers) / (2**0.5 * self.hl_sigma * width))
        return (below[:, 1:] - below[:, :-1]) / (below[:, -1:] - below[:, :1])

    def loss(self, outputs, batch):
        terms = policy_terms(outputs, batch)
        log_shares = tf.nn.log_softmax(outputs.value_logits)
        cross_entropy = -tf.reduce_sum(self.targets(batch["returns"]) * log_shares, axis=1)
        bonus = batch["ent_coef"] * terms["policy_entropy"]
        loss = terms["policy_loss"] - bonus + self.config.vf_coef * cross_entropy
        return {"loss": loss, "value_cross_entropy": cross_entropy, **terms}
