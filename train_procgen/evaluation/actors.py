"""The ways in which an agent can choose actions in evaluation: without dropout, or with it."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, logsumexp

from train_procgen.arrays import Array
from train_procgen.core.actor_memory import ActorMemory
from train_procgen.core.policy import Policy
from train_procgen.envs.procgen_pool import PooledGame
from train_procgen.evaluation.episodes import RunningEpisode, make_episode_env
from train_procgen.evaluation.levels import Task
from train_procgen.methods.base import Addon
from train_procgen.methods.parts import logit_hooks
from train_procgen.networks.distributions import log_softmax
from train_procgen.networks.dropout import draw_keys
from train_procgen.settings.evaluation import AgentConfig

DISAGREEMENTS = ("action_disagreement", "mutual_information", "value_std")


class Actor:
    """Samples actions from the policy with dropout off, or takes the most likely ones."""

    def __init__(
        self, policy: Policy, config: AgentConfig | None = None, addons: Sequence[Addon] = ()
    ) -> None:
        """It has the wrappers and the action logits of those `addons` that wrap evaluation."""
        self._policy = policy.with_hooks(logit_hooks(addons, evaluating=True))
        self._config, self._addons = config or AgentConfig(), addons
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
        )

    def step(self, running: RunningEpisode, action: Array) -> None:
        running.step(action)

    def act(self, running: Sequence[RunningEpisode]) -> Array:
        return self.choose(running, self.forward(running)[0])

    def forward(self, running: Sequence[RunningEpisode]) -> tuple[Array, Array]:
        """Return each episode's logits and value. Call it once a step: it advances the LSTM."""
        logits, values = self._run_network(running, None)
        return logits[:, 0], values[:, 0]

    def choose(self, running: Sequence[RunningEpisode], logits: Array) -> Array:
        rngs = None if self._config.deterministic else [each.action_rng for each in running]
        return self._policy.choose(logits, rngs)[0]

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
        logits, values, states = self._policy.forward(inputs, pad=True)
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

    def forward(self, running: Sequence[RunningEpisode]) -> tuple[Array, Array]:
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
