"""One update on one rank: collect a rollout, learn from it, and report the log's columns."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import SupportsFloat

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.core.runner import Runner, Sampler
from train_procgen.envs.factory import make_env
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.methods.assembly import wrappers_of
from train_procgen.methods.base import Algorithm
from train_procgen.networks.compute import CPU
from train_procgen.settings.algorithm import SCHEDULED
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.plan import LEARNER, Plan

Schedule = Callable[[float], float]  # from the fraction of the run that is left to a value
PhaseProgress = tuple[int, int] | None  # how much of an extra phase is done; None once it is over
_COLUMN_NAME = re.compile(r"\w[\w./ -]*")
_OWN_COLUMNS = re.compile(r"eprewmean|eplenmean|fps|time/.*|misc/.*(nupdates|timesteps|elapsed)")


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
        assert agent.algorithm is not None
        self._algorithm = agent.algorithm
        self._phase_done_before = done if progress and progress.get("phase_is_over") else None

        def stream(name: str) -> np.random.Generator:
            return workers.random_stream(config.seed, name, done)

        # On CPUs the learners wait for the test workers, so that a run repeats exactly.
        self._is_racing = workers.has_test_workers and any(
            workers.world.exchange(workers.is_learner and is_on_a_gpu(agent))
        )
        on_host = agent.reads_obs_on_host or (workers.is_learner and not agent.compute.xla)
        sampler = Sampler(
            agent,
            agent.rng,
            agent.dropout,
            updates_normalizer=workers.is_learner,
            returns_obs=on_host,
        )
        self.runner = Runner(
            env or self._make_env(),
            sampler,
            config.nsteps,
            wrappers=wrappers_of(agent.addons, stream, evaluating=not workers.is_learner),
            needs=agent.needs,
            stopwatch=agent.stopwatch,
        )
        if (shape := self.runner.memory.obs.shape[1:]) != agent.network.obs_shape:
            raise UsageError(
                f"the wrapped environment has observations of {shape}, and the network takes "
                f"{agent.network.obs_shape}. An add-on that changes them needs wraps_evaluation"
            )
        self._store = None
        if workers.is_learner and not on_host:
            self._store = sampler.keep_on_device(self.runner.memory.obs, config.nsteps)
        if state:
            if state["env"] is not None:
                self._algorithm.buffer.restore_state(state.get("buffer", []), self.runner)
            self.runner.restore_state(state)

    def run_update(self, on_phase: Callable[[PhaseProgress], None] = lambda _: None) -> Metrics:
        """Do the next update, and return this rank's columns. All ranks call this together.

        `on_phase` is called at each point of an extra phase at which the run can be saved.
        """
        agent, config, start = self.agent, self.plan.config, time.perf_counter()
        agent.scheduled = {name: self._scheduled(name) for name in SCHEDULED}
        with agent.stopwatch.timing("allreduce"):  # time that no inner phase claims is waiting
            has_phase = type(self._algorithm).extra_phase is not Algorithm.extra_phase
            if has_phase and self.update != self._phase_done_before:
                self._run_extra_phase(on_phase)
            world, peers = agent.workers.world, agent.workers.peers
            race = world.racing(sets_the_pace=agent.workers.is_learner)
            pace = race if self._is_racing else nullcontext(lambda: False)
            with world.together(), pace as is_late, peers.together():
                metrics = self._collect_and_learn(is_late)
            # Test workers need this. It also keeps learners identical on hosts that round apart.
            agent.share_weights()
        self.update += 1
        if config.has_linear_schedule:
            logged = SCHEDULED if config.ent_coef_schedule == "linear" else ("lr", "cliprange")
            metrics |= {f"misc/{name}": agent.scheduled[name] for name in logged}
        return {
            **self.runner.monitor.recent_means(),
            "fps": int(config.batch / (time.perf_counter() - start)),
            **metrics,
            "misc/nupdates": self.update,
            "misc/serial_timesteps": self.update * config.nsteps,
            "misc/total_timesteps": self.update * config.batch,
            "misc/global_timesteps": self.update * self.plan.global_batch,
        }

    def _run_extra_phase(self, on_phase: Callable[[PhaseProgress], None]) -> None:
        workers, has_run = self.agent.workers, False
        steps = self._algorithm.extra_phase() if workers.is_learner else iter(())
        while True:
            with workers.world.together(), workers.peers.together():  # noqa: SIM117
                with self.agent.stopwatch.timing("gradient"):
                    own = next(steps, None)
            if (progress := workers.world.broadcast(own)) is None:
                break
            has_run = True
            on_phase(progress)
        if has_run:
            self.agent.share_weights()
            on_phase(None)

    def _collect_and_learn(self, is_late: Callable[[], bool]) -> Metrics:
        agent, algorithm = self.agent, self._algorithm
        is_kept = agent.workers.is_learner and algorithm.buffer.capacity
        start = self.runner.export_state() if is_kept else None
        rollout = self.runner.run(agent.poll, is_late)
        if self._store:
            rollout["obs"] = self._store.rollout()
        if "next_obs" in agent.needs:
            last = agent.network.normalizer(self.runner.memory.obs)
            rollout["next_obs"] = np.concatenate([rollout["obs"][:, 1:], last[:, None]], axis=1)
        with agent.stopwatch.timing("gradient"):
            if agent.workers.is_learner:
                metrics = self._learn(rollout)
            else:
                rollout |= algorithm.advantages(rollout)
                metrics = (
                    {"misc/rollout_steps": rollout["dones"].shape[1]} if self._is_racing else {}
                )
                _add_columns(metrics, algorithm.test_metrics(rollout), algorithm)
        if start:
            algorithm.buffer.append(rollout, start)
        fit = explained_variance(rollout["values"], rollout["returns"])
        return metrics | {"misc/explained_variance": fit}

    def _learn(self, rollout: Batch) -> Metrics:
        agent, algorithm = self.agent, self._algorithm
        for addon in agent.addons:
            rewards = np.asarray(addon.rewards(rollout), np.float64)
            if rewards.shape != rollout["dones"].shape:
                raise UsageError(
                    f"{type(addon).__name__}.rewards must return an array of [env, step], "
                    f"{rollout['dones'].shape}, not of {rewards.shape}"
                )
            rollout["rewards"] = rewards
        rollout |= algorithm.advantages(rollout)
        metrics: Metrics = {}
        _add_columns(metrics, algorithm.update(rollout), algorithm)
        for addon in agent.addons:
            _add_columns(metrics, addon.after_update(rollout), addon)
        agent.network.normalizer.pool(agent.gather)
        return metrics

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
        buffer = {"buffer": self._algorithm.buffer.export_state()}
        return self.agent.export_state() | self.runner.export_state() | buffer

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


def is_on_a_gpu(agent: Agent) -> bool:
    return agent.compute.device != CPU


def _add_columns(metrics: Metrics, more: Metrics | None, part: object) -> None:
    """Add a part's columns. None may replace another, or be a formula in a spreadsheet."""
    for name, value in (more or {}).items():
        whose = f"{type(part).__name__} logs the column {name!r}"
        if (
            name in metrics
            or _OWN_COLUMNS.fullmatch(str(name))
            or not _COLUMN_NAME.fullmatch(str(name))
        ):
            raise UsageError(f"{whose}: use a new name of letters, digits and _ . / -")
        if np.ndim(value) or not isinstance(value, SupportsFloat):
            raise UsageError(f"{whose}, whose value must be one number, not {value!r}")
        metrics[name] = value if type(value) is int else float(value)


def explained_variance(values: Array, returns: Array) -> float:
    """1 - Var(returns - values) / Var(returns), or nan if the returns do not vary."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else float("nan")
