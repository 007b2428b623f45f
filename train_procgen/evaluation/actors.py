"""Plays a fixed list of episodes to their ends, with an `Actor` that chooses the actions.

Taking the first N episodes that finish in a batch of environments would favour short ones. Here
each episode has a level and random streams of its own, and is played to its end.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.actor_memory import ActorMemory
from train_procgen.core.attributes import Attributes
from train_procgen.core.policy import Policy
from train_procgen.envs.procgen_pool import PooledGame, ProcgenPool
from train_procgen.errors import UsageError
from train_procgen.evaluation.episodes import Episode, RunningEpisode, make_episode_env
from train_procgen.evaluation.levels import Task
from train_procgen.methods.base import Addon
from train_procgen.methods.hooks import overrides
from train_procgen.methods.parts import logit_hooks
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.stopping import Poll, never
from train_procgen.settings.evaluation import AgentConfig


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
        """Finish whatever is left to do for the episodes that have ended."""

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


def play_episodes(
    tasks: Sequence[Task],
    actor: Actor,
    poll: Poll = never,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """Return the episodes in the order of `tasks`. `on_progress` is told how many have ended."""
    waiting = map(actor.start, tasks)
    episodes: list[Episode] = []
    running: list[RunningEpisode] = []
    with closing(ProcgenPool(actor.threads)) as pool, closing(actor):
        while True:
            for started in islice(waiting, actor.batch_size - len(running)):
                poll()
                running.append(started)
                episodes.append(started.episode)
            if not running:
                return episodes
            poll()
            actions = actor.act(running)
            pool.step([e.game for e in running if isinstance(e.game, PooledGame)], actions)
            for each, action in zip(running, actions[:, None], strict=True):
                actor.step(each, action)
                if each.done:
                    each.game.close()
            running = [each for each in running if not each.done]
            on_progress(len(episodes) - len(running))


def play_on_ranks(
    ranks: Ranks,
    tasks: Sequence[Task],
    actor: Actor,
    poll: Poll = never,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """Divide the episodes among the ranks. Rank 0 gets them all, in order, and the others none."""
    with ranks.together():
        own = play_episodes(
            tasks[ranks.rank :: ranks.size],
            actor,
            poll,
            lambda done: on_progress(min(done * ranks.size, len(tasks))),
        )
    shares = ranks.gather(own)
    return [shares[i % ranks.size][i // ranks.size] for i in range(len(tasks))] if shares else []
