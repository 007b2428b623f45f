"""Collects rollouts: a policy plays a batch of environments for a fixed number of steps."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array, Batch, State
from train_procgen.core.acting_rule import SHIFT, ActingRule
from train_procgen.core.actor_memory import ActorMemory, forget
from train_procgen.core.attributes import Attributes
from train_procgen.core.device_frames import FrameStore
from train_procgen.core.policy import Policy
from train_procgen.core.stopwatch import Stopwatch
from train_procgen.envs.vec_env import (
    EpisodeMonitor,
    VecEnv,
    blame_for_step,
    checked_step,
    wrapped,
    wrappers_around,
)
from train_procgen.errors import RunError, UsageError
from train_procgen.networks.dropout import draw_keys
from train_procgen.runtime.stopping import Poll, never


class Player(Protocol):
    """What a runner needs of whatever plays. `states` and `masks` are those of `ActorMemory`."""

    frame_stack: int
    rule: ActingRule | None  # the runner sets it to the `logits` hooks of its wrappers

    def needs_transposed(self, env: VecEnv) -> bool:
        """Whether the environment's images have their channels first, unlike the network's."""

    def initial_states(self, count: int) -> Any: ...

    def step(self, obs: Array, states: Any, masks: Array) -> tuple[Batch, Any]:
        """Return "obs", "actions", "values" and "neglogps" to store, and the next states."""

    def estimates(self, obs: Array, states: Any, masks: Array) -> Batch:
        """Return the "values", and the "logits" if it has any, without acting."""


@dataclass
class Sampler:
    """The `Player` that draws a policy's actions and dropout masks from the stream `rng`."""

    policy: Policy
    rng: np.random.Generator
    dropout: float = 0.0
    keeps_masks: bool = True  # whether the rollout gets the keys of its dropout masks
    keeps_obs: bool = True  # whether it gets the observations
    store: FrameStore | None = None  # in which the observations stay on the device
    updates_normalizer: bool = False
    deterministic: bool = False  # take the most likely actions
    pad: bool = False  # as in `CompiledFunction.concatenate`
    keeps_logits: bool = False
    rule: ActingRule | None = None  # it changes the logits before an action is drawn

    def __post_init__(self) -> None:
        self._network = self.policy.network
        self.frame_stack = self._network.spec.frame_stack

    def needs_transposed(self, env: VecEnv) -> bool:
        return self._network.spec.needs_transposed(env.spaces)

    def initial_states(self, count: int) -> Array | None:
        return self._network.initial_states(count)

    def step(self, obs: Array, states: Any, masks: Array) -> tuple[Batch, Any]:
        if self.updates_normalizer:
            self._network.normalizer.update(obs)
        inputs = self._inputs(obs, states, masks)
        logits, values, states = self.policy.forward(inputs, pad=self.pad, store=self.store)
        drawn_from, shift = self.rule(logits) if self.rule else (logits, None)
        rngs = None if self.deterministic else [self.rng]
        actions, neglogps = self.policy.choose(drawn_from, rngs)
        step = {"obs": inputs["obs"]} if self.keeps_obs and not self.store else {}
        step |= {"actions": actions, "values": values, "neglogps": neglogps}
        if self.keeps_logits or self.rule:  # a replay gives them to the rule again
            step["logits"] = logits
        if shift is not None:
            step[SHIFT] = shift
        if self.dropout and self.keeps_masks:
            step["dropout_keys"] = inputs["dropout_keys"]
        return step, states

    def estimates(self, obs: Array, states: Any, masks: Array) -> Batch:
        logits, values, _ = self.policy.forward(self._inputs(obs, states, masks), pad=self.pad)
        return {"logits": logits, "values": values}

    def _inputs(self, obs: Array, states: Any, masks: Array) -> Batch:
        return {
            "obs": self._network.normalizer(obs),
            "dropout_keys": draw_keys(self.rng, len(obs), self.dropout) if self.dropout else None,
            "states": forget(states, masks),
        }


class Runner:
    """Episodes run on from one rollout into the next.

    Episodes are counted inside the `wrappers`, so the logged returns are the game's own. `needs`
    names the optional entries that the rollouts should have. Only with `trains` may the wrappers
    choose levels. `outermost` is the algorithm's wrapper.
    """

    def __init__(
        self,
        env: VecEnv,
        player: Player,
        nsteps: int,
        *,
        wrappers: Sequence[Callable[[VecEnv], VecEnv]] = (),
        outermost: Callable[[VecEnv], VecEnv] = lambda env: env,
        needs: Collection[str] = (),
        stopwatch: Stopwatch | None = None,
        trains: bool = False,
    ) -> None:
        self.monitor = EpisodeMonitor(env, player.needs_transposed(env), trains=trains)
        self.env = outermost(inner := wrapped(self.monitor, wrappers))
        self._rule = player.rule = ActingRule(self.env, inner)
        self._player, self._nsteps, self._needs = player, nsteps, needs
        self._stopwatch = stopwatch or Stopwatch()
        states = player.initial_states(env.num_envs)
        self.memory = ActorMemory(self.env.obs, player.frame_stack, states)
        self.wrappers = wrappers_around(self.env)  # outermost first
        self.attributes = [Attributes(wrapper, ("state",)) for wrapper in self.wrappers]
        self.unrestored: list[str] = []  # the wrappers' attributes that a resume found no place for
        for each in self.attributes:
            each.adopt()

    def run(self, poll: Poll = never, is_late: Callable[[], bool] = lambda: False) -> Batch:
        """Play `nsteps` steps, or fewer once it `is_late`. Return these as [env, step, ...]:

        obs, actions, values, neglogps   what the policy saw and did
        masks          whether `obs` is the first of an episode
        rewards, dones what the action led to; the rewards are not scaled
        next_values    the value of the next step's `obs`
        final_values   where a time limit ended the episode, the value of its last observation
        level_seeds    the seed of the level that `obs` is from, if `needs` has it
        logits, next_logits   the policy's, for this `obs` and the next, if `needs` has "logits"
        logit_shift    what the add-ons' wrappers added to those logits, if they have that hook
        dropout_keys   the masks that the policy acted with, if it trains with the same ones
        states         with an LSTM, its state before the first step, as [env, ...]
        """
        memory, rollout = self.memory, dict[str, Any]()
        first_states = {} if memory.states is None else {"states": memory.states}
        self.monitor.finished.clear()
        with self._stopwatch.timing("acting"):
            for t in range(self._nsteps):
                poll()
                for name, rows in self._step().items():
                    if not t:  # [env, step] from the start, so that flattening copies nothing
                        shape = (len(rows), self._nsteps, *rows.shape[1:])
                        rollout[name] = np.empty(shape, rows.dtype)
                    rollout[name][:, t] = rows
                if is_late():
                    rollout = {name: rows[:, : t + 1] for name, rows in rollout.items()}
                    break
            last = self._player.estimates(memory.obs, memory.states, memory.masks)
        if not np.isfinite(rollout["rewards"]).all():
            raise RunError(f"{blame_for_step(self.env)} returned a reward that is not finite")
        rollout["next_values"] = np.c_[rollout["values"][:, 1:], np.float32(last["values"])]
        if "logits" in self._needs:
            later = [rollout["logits"][:, 1:], last["logits"][:, None]]
            rollout["next_logits"] = np.concatenate(later, axis=1)
        return rollout | first_states

    def _step(self) -> Batch:
        memory, env = self.memory, self.env
        step, memory.states = self._player.step(memory.obs, memory.states, memory.masks)
        step["masks"], step["final_values"] = memory.masks, np.zeros(env.num_envs, np.float32)
        with self._stopwatch.timing("games"):
            if "level_seeds" in self._needs:
                step["level_seeds"] = env.level_seeds()
            step["rewards"], step["dones"] = checked_step(env, step["actions"])
        if env.truncated.any():
            final_obs, no_masks = memory.stacked_with(env.final_obs), np.zeros(env.num_envs, bool)
            values = self._player.estimates(final_obs, memory.states, no_masks)["values"]
            step["final_values"][env.truncated] = np.asarray(values)[env.truncated]
        memory.observe(env.obs, step["dones"])
        return step

    def replay(self, start: State, rollout: Batch) -> Array:
        """Take a rollout's actions again, and return its "obs".

        `start` is the state before it, or only the "wrappers" if it follows the last replay.
        """
        if "env" in start:
            self.restore_state(start)
        self._restore_wrappers(start)
        memory, actions = self.memory, rollout["actions"]
        obs = np.empty((*actions.shape[:2], *memory.obs.shape[1:]), memory.obs.dtype)
        for t in range(actions.shape[1]):
            obs[:, t] = memory.obs
            if self._rule:  # a wrapper may remember something in it, or draw random numbers
                self._rule(rollout["logits"][:, t])
            _, dones = checked_step(self.env, actions[:, t])
            if self.env.truncated.any():  # a wrapper may have drawn random numbers for it
                _ = self.env.final_obs
            memory.observe(self.env.obs, dones)
        return obs

    def export_state(self) -> State:
        """The "env" is None if the environment cannot be saved."""
        wrappers = [
            {"rng": wrapper.rng.bit_generator.state} | attributes.export_state()
            for wrapper, attributes in zip(self.wrappers, self.attributes, strict=True)
        ]
        return {
            "env": self.monitor.env.export_state(),
            "wrappers": wrappers,
            "episodes": self.monitor.export_state(),
            "memory": self.memory.export_state(with_obs=bool(wrappers)),  # theirs may be random
        }

    def restore_state(self, state: State) -> bool:
        """Return to an exported state, and say whether the environment repeated its episodes.

        If the "env" is None, there are none to repeat: only the recent scores carry over.
        """
        self.monitor.recent.clear()
        self.monitor.recent.extend(map(tuple, state["episodes"]["recent"]))
        if state["env"] is None:
            return True
        is_exact = self.monitor.env.restore_state(state["env"])
        self.monitor.restore_state(state["episodes"])
        self._restore_wrappers(state)
        self.memory.restore_state(state["memory"], lambda: self.env.obs)
        return is_exact

    def _restore_wrappers(self, state: State) -> None:
        wrappers = self.wrappers
        if len(wrappers) != len(state["wrappers"]):
            raise UsageError(
                f"the run had {len(state['wrappers'])} wrapper(s) around its environment, and its "
                f"add-ons now make {len(wrappers)}: restore their code"
            )
        self.unrestored = []
        for wrapper, own, stored in zip(wrappers, self.attributes, state["wrappers"], strict=True):
            wrapper.rng.bit_generator.state = stored["rng"]
            self.unrestored += own.restore_state(stored)
