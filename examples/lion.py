"""The Lion optimizer (Chen et al., arXiv 2302.06675): --optimizer lion:Lion --lr 1e-4

Every weight moves by the same amount, along the sign of a blend of its momentum and its gradient.
"""

import tensorflow as tf

from train_procgen import Optimizer, option


class Lion(Optimizer):
    lion_beta1 = option(0.9, "the momentum's share in the direction of a step", low=0, high=1)
    lion_beta2 = option(0.99, "the decay of the momentum", low=0, high=1)
    slots = {"momentum": 0.0}

    def step(self, name, gradient, weights, slots, lr, count):
        momentum = slots["momentum"]
        direction = tf.sign(self.lion_beta1 * momentum + (1 - self.lion_beta1) * gradient)
        momentum = self.lion_beta2 * momentum + (1 - self.lion_beta2) * gradient
        return lr * direction, {"momentum": momentum}
