"""Minimizes losses over minibatches, together with the other ranks that learn.

Only this module knows of micro-batches, the all-reduce, polling for a stop and timing, so that an
algorithm names none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics
from train_procgen.core.acting_rule import SHIFT
from train_procgen.core.batch import flatten, leading_shape, not_finite, require_aligned, take
from train_procgen.core.device_frames import LazyBatch, unread
from train_procgen.core.engines import CompiledFunction
from train_procgen.core.losses import (
    Diagnosis,
    Terms,
    has_gradient,
    is_zero,
    no_gradient,
    terms_of,
    warn_of_side_effects,
)
from train_procgen.core.policy import Hook, Policy
from train_procgen.core.stepper import Stepper
from train_procgen.core.worker import Worker
from train_procgen.core.xla_engine import tail
from train_procgen.errors import RunError, UsageError
from train_procgen.networks.dropout import draw_keys
from train_procgen.networks.keras_module import TrainingPass
from train_procgen.runtime.backend import tf

__all__ = ["MAIN_LEARNER", "Learner", "Learners", "Terms", "Transform"]
Transform = Callable[[Batch], Batch]
MAIN_LEARNER = "policy"


class Learners(dict[str, "Learner"]):
    """A run's learners by name. Together they must train every trainable variable.

    With `needs_seeds`, every minibatch gets random "seeds". `losses` and `transforms` are the
    add-ons' hooks.
    """

    def __init__(self, worker: Worker, policy: Policy, needs_seeds: bool) -> None:
        self.worker, self.policy, self.needs_seeds = worker, policy, needs_seeds
        self.losses: list[Hook] = []
        self.transforms: list[Hook] = []
        self._claimed: set[str] = set()

    def add(self, learner: Learner, claims: Iterable[str]) -> Learner:
        """The variables that the learner `claims` are no longer `unclaimed`."""
        if learner.name in self:
            raise UsageError(f"there are two learners named {learner.name}: rename one of them")
        self._claimed.update(claims)
        self[learner.name] = learner
        return learner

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
        if untrained := (added - reached) | self.unclaimed.keys():
            raise UsageError(
                f"nothing would train the variable {min(untrained)}: use it in the loss of a "
                "learner that has it, or set its layer's trainable to False"
            )

    def require_all_used(self) -> None:
        """Refuse a hook that no learner applies, and a loss that is seen to train nothing."""
        hooks = [*self.losses, *self.transforms]
        if hooks and not any(learner.has_addons for learner in self.values()):
            raise UsageError(
                f"{hooks[0].name} would have no effect, as the algorithm's learners leave the "
                "add-ons out: pass addons=True to add_learner"
            )
        used = {
            loss.name for each in self.values() for loss in each.losses if loss not in each.idle
        }
        if idle := {loss.name for each in self.values() for loss in each.idle} - used:
            raise no_gradient(f'the term "loss" of {min(idle)}', "give it another name")


class Learner:
    """A loss, the variables that it trains, and their optimizer.

    A loss returns named terms, with one number per sample or one for all. The sum of the terms
    named "loss" is minimized, and the others are logged. Each minibatch passes through the add-ons'
    transforms and `prepare` before it is cut into micro-batches. All learner ranks call the methods
    together.
    """

    def __init__(
        self,
        group: Learners,
        name: str,
        loss: Hook,
        optimizer: Stepper,
        rng: np.random.Generator,
        *,
        addons: bool | None,
        prepare: Sequence[Hook],
    ) -> None:
        self.name, self.variables, self.optimizer = name, optimizer.variables, optimizer
        self.steps = 0
        self.gradient_norm_sum = 0.0  # over its steps, before clipping, until the caller resets it
        self.unreached: set[str] = set()  # the variables that the traced loss does not depend on
        self.idle: list[Hook] = []  # the traced losses that depend on none of the variables
        self._group, self._worker, self._rng = group, group.worker, rng
        self._loss, self._addons, self._prepare = loss, addons, prepare
        self._microbatch_gradient = group.policy.compile(self._trace_gradient)
        self._term_names: list[str] = []  # known once the loss has been traced

    @property
    def has_addons(self) -> bool:
        """Unless it was told, the main learner applies the add-ons if no other learner does."""
        if self._addons is not None:
            return self._addons
        return self.name == MAIN_LEARNER and not any(each._addons for each in self._group.values())

    @property
    def losses(self) -> list[Hook]:
        return [self._loss, *(self._group.losses if self.has_addons else ())]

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
        require_aligned(rollout, 2, f"fit of the learner {self.name} got")
        envs, steps = leading_shape(rollout)[:2]
        length, batch = steps if whole_envs or "states" in rollout else 1, flatten(rollout)
        if (envs * steps // length) % minibatches:
            raise UsageError(
                f"{minibatches} minibatches do not divide {envs * steps // length} rows"
            )
        if "obs" in batch:
            entries = unread(batch)
            batch = LazyBatch(entries, obs=self._worker.policy.engine.upload(entries["obs"]))

        def epoch() -> Iterator[Batch]:
            firsts = self._rng.permutation(envs * steps // length) * length
            for rows in (firsts[:, None] + np.arange(length)).reshape(minibatches, -1):
                yield take(batch, rows)

        return self._train(epoch, epochs, lr, stop)

    def step(self, minibatch: Batch, *, lr: float) -> Metrics:
        """Take one optimizer step on a batch of [sample, ...] arrays."""
        require_aligned(minibatch, 1, f"step of the learner {self.name} got")
        return self._train(lambda: [minibatch], 1, lr)

    def gradient(self, minibatch: Batch) -> Any:
        """This rank's flat buffer for a minibatch: what its optimizer takes, then the terms."""
        return self._sum(self._microbatch_gradient, minibatch)

    def probe(self, minibatch: Batch) -> tuple[Metrics, dict[str, Array]]:
        """The mean of each term, "loss" included, and the unclipped gradient of each variable."""
        require_aligned(minibatch, 1, "the batch has")
        compiled = self._group.policy.compile(partial(self._trace_gradient, appends_loss=True))
        flat = np.asarray(self._sum(compiled, minibatch))
        terms = {"loss": float(flat[-1])} | self._name(self._terms_in(flat[:-1]))
        return terms, self.optimizer.by_name(flat)

    def draw_noise(self, minibatch: Batch) -> Batch:
        """The random inputs that a minibatch needs and did not bring from the rollout."""
        worker, count, noise = self._worker, leading_shape(minibatch)[0], {}
        if worker.dropout and "dropout_keys" not in minibatch:
            noise["dropout_keys"] = draw_keys(worker.rng, count, worker.dropout)
        if self._group.needs_seeds or any(module.is_random for module in worker.network.modules):
            noise["seeds"] = worker.streams["seeds"].integers(2**31, size=(count, 2), dtype="i4")
        return noise

    def _sum(self, compiled: CompiledFunction, minibatch: Batch) -> Any:
        minibatch, dropped = self._transformed(minibatch)
        try:
            if SHIFT in dropped:  # the outputs read it, but only if it is there
                raise KeyError(SHIFT)
            return compiled.sum(minibatch, self._worker.poll)
        except KeyError as error:
            if error.args and (name := error.args[0]) in dropped:
                raise UsageError(
                    f"{dropped[name]} left out {name!r}, which a loss reads: return the whole "
                    "minibatch, as in minibatch | changes"
                ) from None
            raise
        except tf.errors.InvalidArgumentError:
            if faults := self._diagnosis().misshapen(minibatch):
                raise UsageError(faults[0]) from None
            raise

    def _transformed(self, minibatch: Batch) -> tuple[Batch, dict[str, str]]:
        """The minibatch as the losses get it, and the hook that dropped each missing entry."""
        minibatch, dropped = minibatch | self.draw_noise(minibatch), dict[str, str]()
        hooks = [*(self._group.transforms if self.has_addons else ()), *self._prepare]
        was_finite = not (hooks and not_finite(minibatch))
        for hook in hooks:
            names = set(minibatch)
            if not isinstance(minibatch := hook.call(minibatch), dict):
                raise UsageError(f"{hook.name} must return the minibatch, not {minibatch!r}")
            require_aligned(minibatch, 1, f"{hook.name} returned")
            if was_finite and (bad := not_finite(minibatch)):
                raise RunError(f"{hook.name} returned {bad[0]!r} with values that are not finite")
            dropped |= dict.fromkeys(names - minibatch.keys(), hook.name)
        return minibatch | {"minibatch_size": float(leading_shape(minibatch)[0])}, dropped

    def _train(
        self,
        epoch: Callable[[], Iterable[Batch]],
        epochs: int,
        lr: float,
        stop: Callable[[Metrics], bool] | None = None,
    ) -> Metrics:
        workers, timing = self._worker.group, self._worker.stopwatch.timing
        own_terms, norms = [], list[Any]()
        for minibatch in chain.from_iterable(epoch() for _ in range(epochs)):
            with timing("allreduce"):
                with workers.peers.together(), timing("gradient"):
                    flat = self.gradient(minibatch)
                    own_terms.append(self._terms_in(flat))  # this waits for a GPU
                if workers.peers.size > 1:
                    flat = workers.peers.sum(np.asarray(flat) * np.float32(workers.gradient_share))
            if stop and norms:  # rank 0 decides, as hosts may round the mean differently
                verdict: bool = workers.peers.broadcast(stop(self._name(self._terms_in(flat))))
                if verdict:
                    break
            with timing("optimizer"):
                norms.append(self.optimizer.apply(flat, lr))
                self.steps += 1
        with timing("optimizer"):
            if np.isnan(total := sum(map(float, norms))):
                self._blame(epoch())
        self.gradient_norm_sum += total
        means = self._name(np.mean(own_terms, 0, dtype=np.float64))
        steps = {"misc/optimizer_steps": len(norms)} if stop else {}
        return steps | {f"loss/{name}": mean for name, mean in means.items()}

    def _blame(self, minibatches: Iterable[Batch]) -> NoReturn:
        """Find out, with the other learners, why a step was not finite."""
        own = self._diagnosis().not_finite(self._transformed(each)[0] for each in minibatches)
        found = dict.fromkeys(chain(*self._worker.group.peers.exchange(own)))
        cause = f"a term or the gradient of {' and '.join(found)} was not finite"
        if not found:
            cause = f"the result of {self.optimizer.rule_name}.step, or a gradient, was not finite"
        # Weights that have diverged break the learner's own loss, whatever the add-ons do.
        may_have_diverged = not found or self._loss.name in found
        hint = ". The learning rate may be too high" if may_have_diverged else ""
        raise RunError(f"{cause}, so the step was not applied{hint}")

    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._group.policy, self.losses, self.variables)

    def _terms_in(self, flat: Any) -> Array:
        return tail(flat, len(self._term_names))

    def _name(self, terms: Array) -> Metrics:
        return dict(zip(self._term_names, terms.tolist(), strict=True))

    def _trace_gradient(self, batch: Batch, *, appends_loss: bool = False) -> tf.Tensor:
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
        means += [loss[None]] if appends_loss else []
        return tf.concat([*(tf.reshape(part, [-1]) for part in parts), *means], 0)

    def _evaluate_losses(self, batch: Batch, training: TrainingPass) -> tuple[tf.Tensor, Terms]:
        """The loss to minimize and the terms to log, each with one number per sample."""
        outputs = self._group.policy.outputs(batch)
        returned = [(loss, terms_of(loss, outputs, batch)) for loss in self.losses]
        if "loss" not in returned[0][1]:
            raise UsageError(f'{self._loss.name} must return the term to minimize, named "loss"')
        self.idle = [
            loss
            for loss, terms in returned
            if "loss" in terms
            and not (is_zero(terms["loss"]) or has_gradient(terms["loss"], self.variables.values()))
        ]
        for terms in training.layer_losses(self.variables):
            of_layer = Hook("a layer's losses", partial(lambda terms, *_: terms, terms))
            returned.append((of_layer, terms_of(of_layer, outputs, batch)))
        losses = [terms.pop("loss") for _, terms in returned if "loss" in terms]
        logged: Terms = {}
        for loss, terms in returned:
            # Only the main learner logs the add-ons' terms, so the others need not compute them.
            if self.name != MAIN_LEARNER and loss in self.losses[1:]:
                continue
            if twice := terms.keys() & logged.keys():
                raise UsageError(f"{loss.name} logs a second term named {min(twice)}: rename it")
            logged |= terms
        return sum(losses[1:], start=losses[0]), logged

    def _check_trace(
        self, gradients: dict[str, Any], strangers: list[tf.Variable], theirs: list[Any]
    ) -> None:
        """Refuse variables that nothing would train, and losses that would train nothing."""
        for variable, gradient in zip(strangers, theirs, strict=True):
            if gradient is not None:
                raise UsageError(
                    f"the loss depends on the trainable variable {variable.name}, which nothing "
                    "would train or save. Make it a weight of a Keras layer that is in the trunk "
                    "or goes through an add-on's add_layer, or make it a constant"
                )
        self.unreached = {name for name, gradient in gradients.items() if gradient is None}
        self._group.require_all_trained()
        self._group.require_all_used()
        warn_of_side_effects()
