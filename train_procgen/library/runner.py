"""`Runner`."""

from typing import Any

from train_procgen.arrays import Array
from train_procgen.config.algorithm import PPOConfig
from train_procgen.envs.adapters import adapt
from train_procgen.envs.episodes import EpisodeInfo
from train_procgen.library.model import Model
from train_procgen.ppo2.rollouts import Collector


class Runner:
    """Collects rollouts from a bare Procgen or Gymnasium vector environment, like baselines'.

    It picks out and stacks frames, counts episodes and scales rewards, so `env` needs no wrappers.
    `model` may be anything with the `step` and `value` of a Model. With `training=False`, a
    model's dropout stays off. `seed` is for a Gymnasium environment's resets.
    """

    def __init__(
        self,
        *,
        env: Any,
        model: Any,
        nsteps: int,
        gamma: float,
        lam: float,
        reward_gamma: float = PPOConfig.reward_gamma,
        training: bool = True,
        seed: int | None = None,
    ) -> None:
        config = PPOConfig(nsteps=nsteps, gamma=gamma, lam=lam, reward_gamma=reward_gamma)
        self.env, self.model = env, model
        self._collector = Collector(
            adapt(env, seed), config, None, getattr(model, "frame_stack", 1)
        )
        self._training = training
        self._states = getattr(model, "initial_state", None)
        if self._states is None and isinstance(model, Model):
            self._states = model._agent.first_states(self._collector.count)

    def run(self) -> tuple[Array, Array, Array, Array, Array, Array, Any, list[EpisodeInfo]]:
        """`obs, returns, masks, actions, values, neglogpacs, states, epinfos`.

        The arrays are flattened environment by environment: all of the first one's steps first.
        """
        model, first_states = self.model, self._states
        mode = {"training": True} if self._training and getattr(model, "dropout", False) else {}

        def act(frames: Array, masks: Array) -> tuple[Array, Array, Array]:
            actions, values, self._states, neglogps = model.step(
                frames, S=self._states, M=masks, **mode
            )
            return actions, values, neglogps

        frames, returns, masks, actions, values, neglogps, episodes = self._collector.collect(
            act, lambda frames, masks: model.value(frames, S=self._states, M=masks, **mode)
        )
        return frames, returns, masks, actions, values, neglogps, first_states, episodes
