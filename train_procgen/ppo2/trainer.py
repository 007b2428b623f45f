"""One PPO2 update: a rollout, then epochs of minibatches, then a row for the log."""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.plan import Plan
from train_procgen.envs.games import Games
from train_procgen.envs.replay import LevelReplay
from train_procgen.ppo2.advantages import explained_variance
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.engines import Poll
from train_procgen.ppo2.losses import Targets
from train_procgen.ppo2.observations import ObservationScaler
from train_procgen.ppo2.player import Player
from train_procgen.ppo2.rollouts import Collector, Rollout

Schedule = Callable[[float], float]  # of the fraction of the run that is left
Columns = dict[str, float]


class Trainer:
    """`schedules` may replace the settings `lr` and `cliprange`. `done` counts earlier updates."""

    def __init__(
        self,
        agent: Agent,
        games: Games,
        plan: Plan,
        schedules: Mapping[str, Schedule] | None = None,
        done: int = 0,
    ) -> None:
        self.agent, self.plan, self.update = agent, plan, done
        self._schedules, config = schedules or {}, plan.config
        self._replay = games if isinstance(games, LevelReplay) else None
        self._collector = Collector(games, config, agent.stopwatch, agent.policy.spec.frame_stack)
        adapts = agent.team.is_learner and agent.policy.spec.normalize_obs
        self._scaler = ObservationScaler(agent.policy) if adapts else None
        self._player = Player(agent, self._collector, training=True)

    def advance(self, poll: Poll) -> Columns:
        """Collective: do the next update, and return this rank's log columns."""
        agent, config, start = self.agent, self.plan.config, time.perf_counter()
        with agent.stopwatch.timing("allreduce"):  # what no inner phase claims is waiting
            with agent.team.world.together():
                first_states = self._player.states
                with agent.team.peers.together():
                    if agent.team.is_learner:
                        agent.engine.expect_rollout()
                    rollout = self._player.play(poll, self._scaler)
                columns = self._learn(rollout, first_states, poll)
            # Test workers need this. It also keeps learners identical on hosts that round apart.
            agent.share_weights()
        self.update += 1
        return {
            **self._collector.episodes.recent_means(),
            "fps": int(config.batch / (time.perf_counter() - start)),
            **columns,
            "misc/explained_variance": explained_variance(rollout.values, rollout.returns),
            "misc/nupdates": self.update,
            "misc/serial_timesteps": self.update * config.nsteps,
            "misc/total_timesteps": self.update * config.batch,
            "misc/global_timesteps": self.update * self.plan.global_batch,
        }

    def _learn(self, rollout: Rollout, states: Array | None, poll: Poll) -> Columns:
        config, columns = self.plan.config, {}
        frames, returns, masks, actions, values, neglogps, _ = rollout
        samples = Targets.of(returns, actions, values, neglogps, masks, states)
        if self._scaler:
            self._scaler.pool(self.agent.team.peers)
        if self._replay:
            columns = self._replay.score(samples.advantages.reshape(config.num_envs, -1))
        lr, cliprange = self._scheduled("lr"), self._scheduled("cliprange")
        minibatches = self._minibatches(samples.sequence_length)
        stats, steps = self.agent.learn(frames, samples, minibatches, lr, cliprange, poll)
        if config.follows_the_budget:
            columns |= {"misc/lr": lr, "misc/cliprange": cliprange}
        if config.target_kl and self.agent.team.is_learner:
            columns["misc/optimizer_steps"] = steps
        return columns | {f"loss/{name}": value for name, value in stats.items()}

    def _scheduled(self, name: str) -> float:
        config, left = self.plan.config, 1 - self.update / self.plan.updates
        value = self._schedules[name](left) if name in self._schedules else getattr(config, name)
        return float(value * left if getattr(config, f"{name}_schedule") == "linear" else value)

    def _minibatches(self, length: int) -> Iterator[Array]:
        """Rows that are shuffled in whole sequences of `length`."""
        config = self.plan.config
        for _ in range(config.noptepochs):
            firsts = self.agent.rng.permutation(config.batch // length) * length
            yield from (firsts[:, None] + np.arange(length)).reshape(config.nminibatches, -1)

    def export_state(self) -> State:
        """What is this rank's own. Weights and optimiser are the same on all learners."""
        return {
            "rng": self.agent.rng.bit_generator.state,
            "lstm": self._player.states,
            "levels": self._replay.export_choices() if self._replay else None,
            **self._collector.export_state(),
        }

    def restore_state(self, state: State) -> None:
        """Collective. If `state["games"]` is None, episodes start anew."""
        self.agent.rng.bit_generator.state, mid_episode = state["rng"], state["games"] is not None
        if self._replay:
            self._replay.restore_choices(state["levels"], mid_episode=mid_episode)
        self._collector.restore_state(state)
        if mid_episode and self._player.states is not None:
            self._player.states = state["lstm"]
