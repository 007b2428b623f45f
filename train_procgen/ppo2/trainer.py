"""One PPO2 update: a rollout, then epochs of minibatches, then a row for the log."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.plan import Plan
from train_procgen.ppo2.advantages import explained_variance
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.engines import Poll
from train_procgen.ppo2.losses import STAT_NAMES, Targets
from train_procgen.ppo2.rollouts import Collector, Rollout

Schedule = Callable[[float], float]  # of the fraction of the run that is left


class Trainer:
    def __init__(
        self,
        agent: Agent,
        collector: Collector,
        plan: Plan,
        lr: Schedule | None = None,
        cliprange: Schedule | None = None,
    ) -> None:
        self.agent, self.plan = agent, plan
        self.update = 0  # how many are done
        self._collector = collector
        self._lr = lr or (lambda _: plan.config.lr)
        self._cliprange = cliprange or (lambda _: plan.config.cliprange)

    def advance(self, poll: Poll) -> dict[str, float]:
        """Collective: do the next update, and return this rank's log columns."""
        agent, config, start = self.agent, self.plan.config, time.perf_counter()
        left = 1 - self.update / self.plan.updates
        with agent.stopwatch.timing("allreduce"):  # what no inner phase claims is waiting
            with agent.team.world.together():
                with agent.team.peers.together():
                    if agent.team.is_learner:
                        agent.engine.expect_rollout()
                    rollout = self._play(poll)
                samples = to_targets(
                    rollout.returns, rollout.actions, rollout.values, rollout.neglogps
                )
                lr, cliprange = self._lr(left), self._cliprange(left)
                stats = agent.learn(
                    rollout.frames, samples, self._minibatches(), lr, cliprange, poll
                )
            # Test workers need this. It also keeps learners identical on hosts that round apart.
            agent.share_weights()
        self.update += 1
        return {
            **self._collector.episodes.recent_means(),
            "fps": int(config.batch / (time.perf_counter() - start)),
            **{f"loss/{name}": float(value) for name, value in zip(STAT_NAMES, stats, strict=True)},
            "misc/explained_variance": explained_variance(rollout.values, rollout.returns),
            "misc/nupdates": self.update,
            "misc/serial_timesteps": self.update * config.nsteps,
            "misc/total_timesteps": self.update * config.batch,
            "misc/global_timesteps": self.update * self.plan.global_batch,
        }

    def _play(self, poll: Poll) -> Rollout:
        return self._collector.collect(
            lambda frames, _: self.agent.act(frames, training=True),
            lambda frames, _: self.agent.value(frames, training=True),
            poll,
        )

    def _minibatches(self) -> Iterator[Array]:
        config = self.plan.config
        for _ in range(config.noptepochs):
            yield from self.agent.rng.permutation(config.batch).reshape(config.nminibatches, -1)

    def export_state(self) -> State:
        """What is this rank's own. Weights and optimiser are the same on all learners."""
        return {"rng": self.agent.rng.bit_generator.state, **self._collector.export_state()}

    def restore_state(self, state: State, update: int) -> None:
        self.update = update
        self.agent.rng.bit_generator.state = state["rng"]
        self._collector.restore_state(state)


def to_targets(returns: Array, actions: Array, values: Array, neglogps: Array) -> Targets:
    returns, values, neglogps = (np.asarray(a, np.float32) for a in (returns, values, neglogps))
    return Targets(np.asarray(actions, np.int32), returns - values, returns, values, neglogps)
