"""One update on one rank: collect a rollout, learn from it, and report the log's columns."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.config.games import LEVEL_LIMIT
from train_procgen.config.plan import LEARNER, Plan
from train_procgen.core.agent import Agent
from train_procgen.core.runner import Runner, Sampler
from train_procgen.envs.factory import make_env
from train_procgen.envs.vec_env import VecEnv

Schedule = Callable[[float], float]  # from the fraction of the run that is left to a value
SCHEDULED = ("lr", "cliprange")


class Trainer:
    """Starts after `done` updates, from the `progress` that a checkpoint stored, if any.

    Without `env`, it makes the environment that the settings describe. `schedules` replace the
    settings of the same names.
    """

    def __init__(
        self,
        agent: Agent,
        plan: Plan,
        env: VecEnv | None = None,
        schedules: Mapping[str, Schedule] | None = None,
        done: int = 0,
        progress: State | None = None,
    ) -> None:
        self.agent, self.plan, self.update, self._schedules = agent, plan, done, schedules or {}
        config, workers = plan.config, agent.workers
        state = self._restore_agent(progress) if progress else None
        wrappers = [
            partial(addon.wrap_env, rng=workers.random_stream(config.seed, addon.name, done))
            for addon in agent.addons
            if workers.is_learner
        ]
        self.runner = Runner(
            env or self._make_env(),
            Sampler(agent, agent.rng, agent.dropout, updates_normalizer=workers.is_learner),
            config.nsteps,
            wrappers=wrappers,
            needs=agent.needs if workers.is_learner else (),
            stopwatch=agent.stopwatch,
        )
        if state:
            self.runner.restore_state(state)

    def run_update(self) -> Metrics:
        """Do the next update, and return this rank's columns. All ranks call this together."""
        agent, config, start = self.agent, self.plan.config, time.perf_counter()
        agent.scheduled = {name: self._scheduled(name) for name in SCHEDULED}
        with agent.stopwatch.timing("allreduce"):  # time that no inner phase claims is waiting
            with agent.workers.world.together(), agent.workers.peers.together():
                rollout = self.runner.run(agent.poll)
                with agent.stopwatch.timing("gradient"):
                    metrics = self._learn(rollout)
            # Test workers need this. It also keeps learners identical on hosts that round apart.
            agent.share_weights()
        self.update += 1
        if config.has_linear_schedule:
            metrics |= {f"misc/{name}": value for name, value in agent.scheduled.items()}
        return {
            **self.runner.monitor.recent_means(),
            "fps": int(config.batch / (time.perf_counter() - start)),
            **metrics,
            "misc/nupdates": self.update,
            "misc/serial_timesteps": self.update * config.nsteps,
            "misc/total_timesteps": self.update * config.batch,
            "misc/global_timesteps": self.update * self.plan.global_batch,
        }

    def _learn(self, rollout: Batch) -> Metrics:
        agent, algorithm = self.agent, self.agent.algorithm
        assert algorithm is not None
        rollout |= algorithm.advantages(rollout)
        fit = {"misc/explained_variance": explained_variance(rollout["values"], rollout["returns"])}
        if not agent.workers.is_learner:
            return algorithm.test_metrics(rollout) | fit
        metrics = algorithm.update(rollout)
        for addon in agent.addons:
            metrics |= addon.after_update(rollout)
        agent.network.normalizer.pool(agent.gather_from_learners)
        return metrics | fit

    def _scheduled(self, name: str) -> float:
        config, left = self.plan.config, 1 - self.update / self.plan.updates
        value = self._schedules[name](left) if name in self._schedules else getattr(config, name)
        return float(value * left if getattr(config, f"{name}_schedule") == "linear" else value)

    def _make_env(self) -> VecEnv:
        config, workers = self.plan.config, self.agent.workers
        levels = config if workers.is_learner else config.on_levels(0, 0)
        seed = workers.random_stream(config.seed, "games", self.update).integers(LEVEL_LIMIT)
        return make_env(levels, config.num_envs, int(seed), threads=self.agent.compute.threads)

    def export_state(self) -> State:
        """A copy of all that this rank needs to go on, besides the weights and optimizers."""
        return self.agent.export_state() | self.runner.export_state()

    def _restore_agent(self, progress: State) -> State:
        """Restore the agent's share of this rank's stored state, and return that state.

        If the run had other ranks before, this rank inherits the statistics of a former rank, and
        starts new episodes with new random streams.
        """
        workers, roles, states = self.agent.workers, progress["roles"], progress["ranks"]
        if tuple(roles) == workers.roles:
            state: State = states[workers.world.rank]
            self.agent.restore_state(state, mid_episode=state["env"] is not None)
            return state
        role = workers.role if workers.role in roles else LEARNER
        former = [state for its, state in zip(roles, states, strict=True) if its == role]
        state = former[workers.peers.rank % len(former)]
        self.agent.restore_state(state, mid_episode=False)
        self.agent.reseed(self.update)
        return {
            "env": None,
            "episodes": state["episodes"] if role == workers.role else {"recent": []},
        }


def explained_variance(values: Array, returns: Array) -> float:
    """1 - Var(returns - values) / Var(returns), or nan if the returns do not vary."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else float("nan")
