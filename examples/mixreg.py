"""Mixture regularization (Wang et al., arXiv 2010.10814): --addon mixreg:MixReg

Each sample of a minibatch is blended with another sample. The blend keeps the action of the
sample that has the larger weight.
"""

import numpy as np

from train_procgen import Addon, option


class MixReg(Addon):
    mixreg_alpha = option(0.2, "blending weights are drawn from Beta(alpha, alpha)", low=1e-6)
    unsupported = ("lstm", "dropout")  # a blended sample has no LSTM state or dropout mask

    def transform(self, minibatch, rng):
        count = len(minibatch["actions"])
        partners = rng.permutation(count)
        weights = rng.beta(self.mixreg_alpha, self.mixreg_alpha, count).astype(np.float32)

        def blend(rows):
            weight = weights.reshape(-1, *[1] * (rows.ndim - 1))
            return weight * rows + (1 - weight) * rows[partners]

        names = ("obs", "neglogps", "values", "returns", "advantages")
        heavier = np.where(weights > 0.5, np.arange(count), partners)
        blended = {name: blend(minibatch[name]) for name in names}
        chosen = {n: minibatch[n][heavier] for n in ("actions", "logit_shift") if n in minibatch}
        return minibatch | blended | chosen
