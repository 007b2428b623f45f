"""`Runner`, which collects rollouts for a training loop that the caller writes."""

from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch, State
from train_procgen.cli.arguments import public
from train_procgen.compat.model import Model
from train_procgen.core import runner
from train_procgen.core.batch import flatten
from train_procgen.envs.factory import adapt
from train_procgen.envs.vec_env import EpisodeInfo, VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.ppo2 import gae, scale_rewards
from train_procgen.settings.network import Spaces
from train_procgen.settings.training import UpdateConfig


class Runner:
    """Collects rollouts from a bare Procgen or Gymnasium vector environment, like baselines'.

    It picks out and stacks frames, counts episodes and scales rewards, so `env` needs no wrappers.
    `model` may be anything with the `step` and `value` of a Model. With `training=False`, a
    model's dropout stays off. `seed` is for a Gymnasium environment's resets.
    """

    @public()
    def __init__(
        self,
        *,
        env: Any,
        model: Any,
        nsteps: int,
        gamma: float,
        lam: float,
        reward_gamma: float = UpdateConfig.reward_gamma,
        scale_rewards: bool = True,
        training: bool = True,
        seed: int | None = None,
    ) -> None:
        self._config = UpdateConfig(
            nsteps=nsteps,
            gamma=gamma,
            lam=lam,
            reward_gamma=reward_gamma,
            scale_rewards=scale_rewards,
        )
        if not all(callable(getattr(model, method, None)) for method in ("step", "value")):
            raise UsageError(f"model must have the methods step and value, and {model!r} does not")
        self.env, self.model = env, model
        player = _ModelPlayer(self, training)
        self._runner = runner.Runner(adapt(env, seed), player, self._config.nsteps)
        self._scaler_state: State = {}

    def run(self) -> tuple[Array, Array, Array, Array, Array, Array, Any, list[EpisodeInfo]]:
        """Return `obs, returns, masks, actions, values, neglogpacs, states, epinfos`.

        The arrays are flattened environment by environment: all of the first one's steps first.
        """
        config, state, rollout = self._config, self._scaler_state, self._runner.run()
        if config.scale_rewards:
            rollout["rewards"] = scale_rewards(rollout, config.reward_gamma, state, state)
        flat = flatten(rollout | gae(rollout, config.gamma, config.lam))
        names = ("obs", "returns", "masks", "actions", "values", "neglogps")
        obs, returns, masks, actions, values, neglogps = (flat[name] for name in names)
        episodes = list(self._runner.monitor.finished)
        return obs, returns, masks, actions, values, neglogps, flat.get("states"), episodes


class _ModelPlayer:
    """Presents the runner's model, which the caller may replace, as the core's `Player`."""

    rule: Any = None  # its environment has no wrappers

    def __init__(self, owner: Runner, training: bool) -> None:
        self._owner, self._training = owner, training
        self.frame_stack: int = getattr(owner.model, "frame_stack", 1)

    def needs_transposed(self, env: VecEnv) -> bool:
        model = self._owner.model
        return isinstance(model, Model) and model._worker.network.spec.needs_transposed(
            Spaces(env.obs.shape[1:], *model._worker.network.spec.spaces[1:])
        )

    def initial_states(self, count: int) -> Any:
        model = self._owner.model
        states = getattr(model, "initial_state", None)
        if states is None and isinstance(model, Model):
            return model._worker.network.initial_states(count)
        return states

    def step(self, obs: Array, states: Any, masks: Array) -> tuple[Batch, Any]:
        actions, values, states, neglogps = self._call("step", obs, states, masks)
        return {
            "obs": obs,
            "actions": np.array(actions, np.int64 if np.ndim(actions) == 1 else np.float32),
            "values": np.full(len(obs), values, np.float32),
            "neglogps": np.full(len(obs), neglogps, np.float32),
        }, states

    def estimates(self, obs: Array, states: Any, masks: Array) -> Batch:
        return {"values": np.full(len(obs), self._call("value", obs, states, masks), np.float32)}

    def _call(self, method: str, obs: Array, states: Any, masks: Array) -> Any:
        model = self._owner.model
        mode = {"training": True} if self._training and getattr(model, "dropout", False) else {}
        return getattr(model, method)(obs, S=states, M=masks, **mode)
