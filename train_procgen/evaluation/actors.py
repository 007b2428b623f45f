"""The ways in which an agent can choose actions in evaluation: without dropout, or with it."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, logsumexp

from train_procgen.arrays import Array, Batch
from train_procgen.core.actor_memory import ActorMemory
from train_procgen.core.attributes import Attributes
from train_procgen.core.policy import Policy
from train_procgen.envs.procgen_pool import PooledGame
from train_procgen.errors import UsageError
from train_procgen.evaluation.episodes import RunningEpisode, make_episode_env
from train_procgen.evaluation.levels import Task
from train_procgen.methods.base import Addon
from train_procgen.methods.hooks import overrides
from train_procgen.methods.parts import logit_hooks
from train_procgen.networks.distributions import log_softmax
from train_procgen.networks.dropout import draw_keys
from train_procgen.settings.evaluation import AgentConfig

DISAGREEMENTS = ("action_disagreement", "mutual_information", "value_std")


class Actor:
    """Samples actions from the policy with dropout off, or takes the most likely ones."""

    _records = False

    def __init__(
        self, policy: Policy, config: AgentConfig | None = None, addons: Sequence[Addon] = ()
    ) -> None:
        """It has the wrappers and the action logits of those `addons` that wrap evaluation."""
        self._policy = policy.with_hooks(logit_hooks(addons, evaluating=True))
        self._config, self._addons = config or AgentConfig(), addons
        traced = [a for a in addons if a.wraps_evaluation and overrides(a, "action_logits")]
        self._traced = {Attributes(addon, ("state",)): dict[str, str]() for addon in traced}
        for attributes, at_first in self._traced.items():
            attributes.adopt()
            at_first |= attributes.fingerprints()
        compute = policy.compute
        self.batch_size = 256 if compute.xla or compute.kernel == "native" else 64 * compute.threads
        self.threads = compute.threads
        self._passes = 1  # through the network, for each observation

    def start(self, task: Task, *, render: bool = False) -> RunningEpisode:
        """The game is stepped in a batch with the others, unless a wrapper needs to step it."""
        is_wrapped = any(addon.wraps_evaluation for addon in self._addons)
        is_pooled = PooledGame.can_play(task.env) and not (render or is_wrapped)
        game = (
            PooledGame(task.single_level()) if is_pooled else make_episode_env(task, render=render)
        )
        spec = self._policy.network.spec
        states = self._policy.network.initial_states(self._passes)
        return RunningEpisode(
            task,
            game,
            lambda obs: ActorMemory(obs, spec.frame_stack, states),
            addons=self._addons,
            max_steps=self._config.max_steps,
            transposes=spec.needs_transposed(game.spaces),
            records=self._records,
        )

    def step(self, running: RunningEpisode, action: Array) -> None:
        running.step(action)

    def close(self) -> None:
        pass

    def act(self, running: Sequence[RunningEpisode]) -> Array:
        return self.choose(running, self.forward(running)[0])

    def forward(self, running: Sequence[RunningEpisode]) -> tuple[Array, Array]:
        """Return each episode's logits and value. Call it once a step: it advances the LSTM."""
        self._require_constant_addons()
        logits, values = self._estimates(running)
        for row, each in enumerate(running):
            if each.rule:
                logits[row] = each.rule(logits[row : row + 1])[0][0]
        return logits, values

    def choose(self, running: Sequence[RunningEpisode], logits: Array) -> Array:
        is_greedy = self._config.deterministic or self._policy.network.spec.greedy
        rngs = None if is_greedy else [each.action_rng for each in running]
        return self._policy.choose(logits, rngs)[0]

    def _require_constant_addons(self) -> None:
        """All episodes share one `action_logits`, so none of them may change what it reads."""
        for attributes, before in self._traced.items():
            if changed := attributes.fingerprints().items() - before.items():
                addon = type(attributes.owner).__name__
                raise UsageError(
                    f"{addon}.{min(changed)[0]} changes during an evaluation, whose episodes all "
                    f"share {addon}.action_logits. For a rule with memory, override logits in the "
                    "add-on's EnvWrapper, as each episode has its own wrapper"
                )

    def _estimates(self, running: Sequence[RunningEpisode]) -> tuple[Array, Array]:
        logits, values = self._run_network(running, None)
        return logits[:, 0].copy(), values[:, 0]

    def _forward(self, inputs: Batch) -> tuple[Array, Array, Array | None]:
        return self._policy.forward(inputs, pad=True)

    def _run_network(
        self, running: Sequence[RunningEpisode], dropout_keys: Array | None
    ) -> tuple[Array, Array]:
        """Logits and values as [episode, pass, ...]. Each pass has an LSTM state of its own."""
        network, memories = self._policy.network, [each.memory for each in running]
        obs = network.normalizer(np.concatenate([memory.obs for memory in memories]))
        obs = obs.repeat(self._passes, axis=0) if self._passes > 1 else obs
        inputs = {"obs": obs, "dropout_keys": dropout_keys}
        if network.spec.lstm:
            inputs["states"] = np.concatenate([memory.states for memory in memories])
        logits, values, states = self._forward(inputs)
        if states is not None:
            for memory, own in zip(memories, np.split(states, len(running)), strict=True):
                memory.states = own
        shape = len(running), self._passes
        return logits.reshape(*shape, -1), values.reshape(shape)


class MCDropoutActor(Actor):
    """Averages the action probabilities of `samples` fresh dropout masks at every step.

    `sums` adds up the DISAGREEMENTS over the `steps` that it has taken. They are the share of
    pairs of masks whose most likely actions differ, the entropy of the mean policy minus the masks'
    mean entropy, and the standard deviation of the value.
    """

    def __init__(
        self,
        policy: Policy,
        config: AgentConfig,
        addons: Sequence[Addon],
        rate: float,
        samples: int,
    ) -> None:
        super().__init__(policy, config, addons)
        if samples > 4:
            self.batch_size = max(1, 4 * self.batch_size // samples)
        self._rate, self._passes = rate, samples
        self.sums, self.steps = np.zeros(len(DISAGREEMENTS)), 0

    def _estimates(self, running: Sequence[RunningEpisode]) -> tuple[Array, Array]:
        keys = [draw_keys(each.mask_rng, self._passes, self._rate) for each in running]
        logits, values = self._run_network(running, np.concatenate(keys))
        logps = log_softmax(logits)
        if self._passes > 1:
            self.sums += disagreements(np.exp(logps), values).sum(axis=1)
            self.steps += len(running)
        return logsumexp(logps, axis=1), values.mean(axis=1)


def disagreements(probabilities: Array, values: Array) -> Array:
    """The DISAGREEMENTS as [3, step], from [step, mask, action] and [step, mask]."""
    masks, choices = values.shape[1], probabilities.argmax(axis=2)
    differing = (choices[:, :, None] != choices[:, None]).sum(axis=(1, 2)) / (masks * (masks - 1))
    information = entr(probabilities.mean(axis=1)).sum(1) - entr(probabilities).sum(2).mean(1)
    return np.stack([differing, information.clip(0), values.std(axis=1, ddof=1)])
