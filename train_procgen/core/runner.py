"""Collects rollouts: a policy plays a batch of environments for a fixed number of steps."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array, Batch, State
from train_procgen.core.actor_memory import ActorMemory, forget
from train_procgen.core.batch import in_32_bits
from train_procgen.core.device_rollout import ObsStore
from train_procgen.core.engines import CompiledFunction
from train_procgen.core.state import checked_copy
from train_procgen.core.stopwatch import Stopwatch
from train_procgen.envs.vec_env import EnvWrapper, EpisodeMonitor, VecEnv, checked_step, wrapped
from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.networks.dropout import draw_keys
from train_procgen.runtime.stopping import Poll, never


class Policy(Protocol):
    """What a runner needs of an agent. `states` and `masks` are those of `ActorMemory`."""

    frame_stack: int

    def needs_transposed(self, env: VecEnv) -> bool:
        """Whether the environment's images have their channels first, unlike the network's."""

    def initial_states(self, count: int) -> Any: ...

    def step(self, obs: Array, states: Any, masks: Array) -> tuple[Batch, Any]:
        """Return "obs", "actions", "values" and "neglogps" to store, and the next states."""

    def value(self, obs: Array, states: Any, masks: Array) -> Array: ...


@dataclass
class Sampler:
    """The `Policy` that samples an agent's actions from the random stream `rng`."""

    agent: Agent
    rng: np.random.Generator
    dropout: float = 0.0
    updates_normalizer: bool = False
    deterministic: bool = False  # take the likeliest actions
    pad: bool = False  # as in `CompiledFunction.concatenate`
    returns_obs: bool = True  # or the rollout has no copy of them on the host

    def __post_init__(self) -> None:
        self.frame_stack = self.agent.network.spec.frame_stack
        self._recording: CompiledFunction | None = None

    def keep_on_device(self, first_obs: Array, nsteps: int) -> ObsStore:
        """From now on, leave the observations of each rollout on the device."""
        step = in_32_bits({"obs": self.agent.network.normalizer(first_obs)})["obs"]
        store = ObsStore(self.agent.compute.device, step.shape, step.dtype.name, nsteps)
        self._recording = self.agent.compile_recording(store)
        return store

    def needs_transposed(self, env: VecEnv) -> bool:
        return self.agent.network.spec.needs_transposed(env.spaces)

    def initial_states(self, count: int) -> Array | None:
        return self.agent.network.initial_states(count)

    def step(self, obs: Array, states: Any, masks: Array) -> tuple[Batch, Any]:
        network = self.agent.network
        if self.updates_normalizer:
            network.normalizer.update(obs)
        inputs = self._inputs(obs, states, masks)
        logits, values, states = self.agent.forward(inputs, pad=self.pad, compiled=self._recording)
        kind = network.distribution
        if self.deterministic:
            actions = kind.mode(logits)
            neglogps = kind.neglogp(logits, actions)
        else:
            actions, neglogps = kind.sample(logits, kind.draw_noise(logits, self.rng))
        step = {"obs": inputs["obs"]} if self.returns_obs else {}
        step |= {"actions": actions, "values": values, "neglogps": neglogps}
        if self.dropout and self.agent.config.dropout_masks == "rollout":
            step["dropout_keys"] = inputs["dropout_keys"]
        return step, states

    def value(self, obs: Array, states: Any, masks: Array) -> Array:
        return self.agent.forward(self._inputs(obs, states, masks), pad=self.pad)[1]

    def _inputs(self, obs: Array, states: Any, masks: Array) -> Batch:
        return {
            "obs": self.agent.network.normalizer(obs),
            "dropout_keys": draw_keys(self.rng, len(obs), self.dropout) if self.dropout else None,
            "states": forget(states, masks),
        }


class Runner:
    """Episodes run on from one rollout into the next.

    Episodes are counted inside the `wrappers`, so the logged returns are the game's own. `needs`
    names the optional entries that the rollouts should have.
    """

    def __init__(
        self,
        env: VecEnv,
        policy: Policy,
        nsteps: int,
        *,
        wrappers: Sequence[Callable[[VecEnv], VecEnv]] = (),
        needs: Collection[str] = (),
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.monitor = EpisodeMonitor(env, policy.needs_transposed(env))
        self.env: VecEnv = self.monitor
        for wrap in wrappers:
            self.env = wrapped(self.env, wrap)
        self._policy, self._nsteps, self._needs = policy, nsteps, needs
        self._stopwatch = stopwatch or Stopwatch()
        states = policy.initial_states(env.num_envs)
        self.memory = ActorMemory(self.env.obs, policy.frame_stack, states)

    def run(self, poll: Poll = never, is_late: Callable[[], bool] = lambda: False) -> Batch:
        """Play `nsteps` steps, or fewer once it `is_late`. Return these as [env, step, ...]:

        obs, actions, values, neglogps   what the policy saw and did
        masks          whether `obs` is the first of an episode
        rewards, dones what the action led to; the rewards are not scaled
        next_values    the value of the next step's `obs`
        final_values   where a time limit ended the episode, the value of its last observation
        level_seeds    the seed of the level that `obs` is from, if `needs` has it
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
            last_values = self._policy.value(memory.obs, memory.states, memory.masks)
        rollout["next_values"] = np.c_[rollout["values"][:, 1:], np.float32(last_values)]
        return rollout | first_states

    def _step(self) -> Batch:
        memory, env = self.memory, self.env
        step, memory.states = self._policy.step(memory.obs, memory.states, memory.masks)
        step["masks"], step["final_values"] = memory.masks, np.zeros(env.num_envs, np.float32)
        with self._stopwatch.timing("games"):
            if "level_seeds" in self._needs:
                step["level_seeds"] = env.level_seeds()
            step["rewards"], step["dones"] = checked_step(env, step["actions"])
        if env.truncated.any():
            final_obs, no_masks = memory.stacked_with(env.final_obs), np.zeros(env.num_envs, bool)
            values = self._policy.value(final_obs, memory.states, no_masks)
            step["final_values"][env.truncated] = np.asarray(values)[env.truncated]
        memory.observe(env.obs, step["dones"])
        return step

    def replay(self, start: State, actions: Array) -> Array:
        """Take a rollout's actions again, and return its "obs".

        `start` is the state before it, or only the "wrappers" if it follows the last replay.
        """
        if "env" in start:
            self.restore_state(start)
        self._restore_wrappers(start)
        memory = self.memory
        obs = np.empty((*actions.shape[:2], *memory.obs.shape[1:]), memory.obs.dtype)
        for t in range(actions.shape[1]):
            obs[:, t] = memory.obs
            _, dones = checked_step(self.env, actions[:, t])
            if self.env.truncated.any():  # a wrapper may have drawn random numbers for it
                _ = self.env.final_obs
            memory.observe(self.env.obs, dones)
        return obs

    def export_state(self) -> State:
        """The "env" is None if the environment cannot be saved."""
        wrappers = self._wrappers()
        return {
            "env": self.monitor.env.export_state(),
            "wrappers": [
                checked_copy(w.export_state(), f"{type(w).__name__}.state") for w in wrappers
            ],
            "episodes": self.monitor.export_state(),
            "memory": self.memory.export_state(with_obs=bool(wrappers)),  # theirs may be random
        }

    def restore_state(self, state: State) -> None:
        """If the "env" is None, new episodes start and only the recent scores carry over."""
        self.monitor.recent.clear()
        self.monitor.recent.extend(map(tuple, state["episodes"]["recent"]))
        if state["env"] is not None:
            self.monitor.env.restore_state(state["env"])
            self.monitor.restore_state(state["episodes"])
            self._restore_wrappers(state)
            self.memory.restore_state(state["memory"], lambda: self.env.obs)

    def _restore_wrappers(self, state: State) -> None:
        wrappers = self._wrappers()
        if len(wrappers) != len(state["wrappers"]):
            raise UsageError(
                f"the run had {len(state['wrappers'])} wrapper(s) around its environment, and its "
                f"add-ons now make {len(wrappers)}: restore their code"
            )
        for wrapper, stored in zip(wrappers, state["wrappers"], strict=True):
            wrapper.restore_state(stored)

    def _wrappers(self) -> list[EnvWrapper]:
        """The wrappers around the monitor, outermost first."""
        wrappers, env = [], self.env
        while isinstance(env, EnvWrapper) and env is not self.monitor:
            wrappers.append(env)
            env = env.env
        return wrappers
