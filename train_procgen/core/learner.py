"""Minimizes losses over minibatches, together with the other ranks that learn.

Only this module knows of micro-batches, the all-reduce, polling for a stop and timing, so that an
algorithm names none of them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics
from train_procgen.core.batch import flatten, leading_shape, per_sample, take
from train_procgen.core.device_frames import LazyBatch, unread
from train_procgen.core.stepper import Stepper
from train_procgen.core.worker import Worker
from train_procgen.errors import RunError, UsageError
from train_procgen.networks.dropout import draw_keys
from train_procgen.networks.keras_module import TrainingPass
from train_procgen.networks.network import Outputs
from train_procgen.runtime.backend import tf

Terms = dict[str, "tf.Tensor"]
Loss = Callable[[Outputs, Batch], Terms]
Transform = Callable[[Batch], Batch]
MAIN_LEARNER = "policy"


class Learners(dict[str, "Learner"]):
    """A run's learners by name. Together they must train every trainable variable.

    With `needs_seeds`, every minibatch gets random "seeds".
    """

    def __init__(self, worker: Worker, needs_seeds: bool) -> None:
        self.worker, self.needs_seeds = worker, needs_seeds
        self._claimed: set[str] = set()

    def add(
        self,
        name: str,
        losses: Sequence[Loss],
        optimizer: Stepper,
        transforms: Sequence[Transform],
        rng: np.random.Generator,
        claims: Iterable[str],
    ) -> Learner:
        """Make a learner. The variables that it `claims` are no longer `unclaimed`."""
        if name in self:
            raise UsageError(f"there are two learners named {name}: rename one of them")
        self._claimed.update(claims)
        self[name] = Learner(self, losses, optimizer, transforms, rng)
        return self[name]

    @property
    def unclaimed(self) -> Mapping[str, tf.Variable]:
        """The trainable variables that are left for a learner that names none."""
        trainable = self.worker.network.trainable
        return {name: v for name, v in trainable.items() if name not in self._claimed}

    @property
    def steps(self) -> int:
        """The optimizer steps of all learners since this process made them."""
        return sum(learner.steps for learner in self.values())

    def require_all_trained(self) -> None:
        """Refuse a trainable variable that no learner has, or that no loss is seen to reach."""
        reached = {n for each in self.values() for n in each.variables.keys() - each.unreached}
        modules = [module for module in self.worker.network.modules if module.is_added]
        added = {name for module in modules for name in module.trainable}
        for name in sorted((added - reached) | self.unclaimed.keys()):
            raise UsageError(
                f"nothing would train the variable {name}: use it in the loss of a learner that "
                "has it, or set its layer's trainable to False"
            )


class Learner:
    """A loss, the variables that it trains, and their optimizer.

    Each of `losses` returns named terms, with one number per sample or one for all. The sum of
    the terms named "loss" is minimized, and the others are logged. Each minibatch passes through
    the `transforms` before it is cut into micro-batches. All learner ranks call the methods
    together.
    """

    def __init__(
        self,
        group: Learners,
        losses: Sequence[Loss],
        optimizer: Stepper,
        transforms: Sequence[Transform],
        rng: np.random.Generator,
    ) -> None:
        self.variables, self.optimizer, self.steps = optimizer.variables, optimizer, 0
        self.gradient_norm_sum = 0.0  # over its steps, before clipping, until the caller resets it
        self.unreached: set[str] = set()  # the variables that the traced loss does not depend on
        self._group, self._worker = group, group.worker
        self._losses, self._transforms, self._rng = losses, transforms, rng
        self._microbatch_gradient = self._worker.policy.engine.compile(self._trace_gradient)
        self._term_names: list[str] = []  # known once the loss has been traced

    def fit(
        self,
        rollout: Batch,
        *,
        epochs: int,
        minibatches: int,
        lr: float,
        whole_envs: bool = False,
        stop: Callable[[Metrics], bool] | None = None,
    ) -> Metrics:
        """Train on a batch of [env, step, ...] arrays. Return the mean of each logged term.

        Each epoch shuffles the samples and cuts them into `minibatches`. With `whole_envs` or an
        LSTM, it shuffles environments instead. `stop` gets each later minibatch's terms, averaged
        over all learners. If it returns True, the training ends without that minibatch's step.
        """
        envs, steps = leading_shape(rollout)[:2]
        length, batch = steps if whole_envs or "states" in rollout else 1, flatten(rollout)
        if (envs * steps // length) % minibatches:
            raise UsageError(
                f"{minibatches} minibatches do not divide {envs * steps // length} rows"
            )
        if "obs" in batch:
            entries = unread(batch)
            batch = LazyBatch(entries, obs=self._worker.policy.engine.upload(entries["obs"]))

        def shuffled() -> Iterator[Batch]:
            for _ in range(epochs):
                firsts = self._rng.permutation(envs * steps // length) * length
                for rows in (firsts[:, None] + np.arange(length)).reshape(minibatches, -1):
                    yield take(batch, rows)

        return self._train(shuffled(), lr, stop)

    def step(self, minibatch: Batch, *, lr: float) -> Metrics:
        """Take one optimizer step on a batch of [sample, ...] arrays."""
        return self._train([minibatch], lr)

    def gradient(self, minibatch: Batch) -> Any:
        """This rank's flat buffer for a minibatch: what its optimizer takes, then the terms."""
        minibatch = minibatch | self.draw_noise(minibatch)
        for transform in self._transforms:
            if not isinstance(minibatch := transform(minibatch), dict):
                raise UsageError(f"transform must return the minibatch, not {minibatch!r}")
        size = {"minibatch_size": float(leading_shape(minibatch)[0])}
        return self._microbatch_gradient.sum(minibatch | size, self._worker.poll)

    def draw_noise(self, minibatch: Batch) -> Batch:
        """The random inputs that a minibatch needs and did not bring from the rollout."""
        worker, count, noise = self._worker, leading_shape(minibatch)[0], {}
        if worker.dropout and "dropout_keys" not in minibatch:
            noise["dropout_keys"] = draw_keys(worker.rng, count, worker.dropout)
        if self._group.needs_seeds or any(module.is_random for module in worker.network.modules):
            noise["seeds"] = worker.streams["seeds"].integers(2**31, size=(count, 2), dtype="i4")
        return noise

    def _train(
        self, minibatches: Iterable[Batch], lr: float, stop: Callable[[Metrics], bool] | None = None
    ) -> Metrics:
        workers, timing = self._worker.group, self._worker.stopwatch.timing
        own_terms, norms = [], list[Any]()
        for minibatch in minibatches:
            with timing("allreduce"):
                with workers.peers.together(), timing("gradient"):
                    flat = self.gradient(minibatch)
                    own_terms.append(self._terms_in(flat))
                if workers.peers.size > 1:
                    flat = workers.peers.sum(np.asarray(flat) * np.float32(workers.gradient_share))
            if stop and norms:  # rank 0 decides, as hosts may round the mean differently
                verdict: bool = workers.peers.broadcast(stop(self._name(self._terms_in(flat))))
                if verdict:
                    break
            with timing("optimizer"):
                norms.append(self.optimizer.apply(flat, lr))
                self.steps += 1
        with timing("gradient"):  # on a GPU, this is the first wait for the device
            if np.isnan(total := sum(map(float, norms))):
                raise RunError(
                    "a loss or gradient was not finite, so the step was not applied. "
                    "The learning rate may be too high"
                )
        self.gradient_norm_sum += total
        means = self._name(np.mean([np.asarray(terms) for terms in own_terms], 0, dtype=np.float64))
        steps = {"misc/optimizer_steps": len(norms)} if stop else {}
        return steps | {f"loss/{name}": mean for name, mean in means.items()}

    def _terms_in(self, flat: Any) -> Any:
        return flat[len(flat) - len(self._term_names) :] + 0  # a view would keep all of `flat`

    def _name(self, terms: Array) -> Metrics:
        return dict(zip(self._term_names, np.asarray(terms).tolist(), strict=True))

    def _trace_gradient(self, batch: Batch) -> tf.Tensor:
        """One micro-batch's share of the flat buffer. The shares sum to the minibatch's buffer."""
        network, size = self._worker.network, batch["minibatch_size"]
        with tf.GradientTape() as tape, TrainingPass(batch.get("seeds")) as training:
            losses, terms = self._evaluate_losses(batch, training)
            loss = tf.reduce_sum(losses) / size
        known = {variable.ref() for variable in network.variables.values()}
        strangers = [v for v in tape.watched_variables() if v.ref() not in known]
        own, theirs = tape.gradient(loss, [list(self.variables.values()), strangers])
        self._check_trace(dict(zip(self.variables, own, strict=True)), strangers, theirs)

        parts = [
            tf.zeros_like(variable) if gradient is None else gradient
            for variable, gradient in zip(self.variables.values(), own, strict=True)
        ]
        share = tf.cast(tf.size(losses), tf.float32) / size
        parts += [share * training.change_of(v) for v in self.optimizer.statistics.values()]
        self._term_names = list(terms)
        means = [tf.reduce_sum(list(terms.values()), 1) / size] if terms else []
        return tf.concat([*(tf.reshape(part, [-1]) for part in parts), *means], 0)

    def _evaluate_losses(self, batch: Batch, training: TrainingPass) -> tuple[tf.Tensor, Terms]:
        """The loss to minimize and the terms to log, each with one number per sample."""
        outputs, losses, logged = self._worker.network(batch), [], {}
        returned = [function(outputs, batch) for function in self._losses]
        for terms in [*returned, *training.layer_losses(self.variables)]:
            if not isinstance(terms, dict):
                raise UsageError(f"a loss must return a dict of terms, not {type(terms).__name__}")
            for name, term in terms.items():
                if name in logged:
                    raise UsageError(f"two losses log a term named {name}: rename one of them")
                term = per_sample_term(term, batch, f"the loss term {name}")
                if name == "loss":
                    losses.append(term)
                else:
                    logged[name] = term
        if "loss" not in returned[0]:
            raise UsageError('a learner\'s loss must return the term to minimize, named "loss"')
        return sum(losses[1:], start=losses[0]), logged

    def _check_trace(
        self, gradients: dict[str, Any], strangers: list[tf.Variable], theirs: list[Any]
    ) -> None:
        """Refuse variables that nothing would train, and warn of randomness that is not saved."""
        for variable, gradient in zip(strangers, theirs, strict=True):
            if gradient is not None:
                raise UsageError(
                    f"the loss depends on the trainable variable {variable.name}, which nothing "
                    "would train or save. Make it a weight of a Keras layer that is in the trunk "
                    "or goes through an add-on's add_layer, or make it a constant"
                )
        self.unreached = {name for name, gradient in gradients.items() if gradient is None}
        self._group.require_all_trained()
        operations = tf.compat.v1.get_default_graph().get_operations()
        if any(operation.type.startswith(("Random", "Multinomial")) for operation in operations):
            warnings.warn(
                "the loss uses TensorFlow's global random numbers, so the run will neither repeat "
                "nor resume exactly: use tf.random.stateless_* with the batch's seeds",
                stacklevel=1,
            )


def per_sample_term(term: Any, batch: Batch, description: str) -> tf.Tensor:
    """Check a loss term, and return it as float32 with one number per sample."""
    if not tf.is_tensor(term) or term.shape.rank not in (0, 1):
        found = f"shape {term.shape}" if tf.is_tensor(term) else type(term).__name__
        raise UsageError(
            f"{description} must be a tensor of one number, or of one for each sample, not {found}"
        )
    term = tf.cast(term, tf.float32)
    samples = tf.shape(next(iter(per_sample(batch).values())))[:1]
    return term if term.shape.rank else term + tf.zeros(samples)
