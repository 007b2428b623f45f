"""One update on one rank: collect a rollout, learn from it, and report the log's columns."""

import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.core.batch import in_32_bits
from train_procgen.core.device_frames import FrameStore, LazyBatch
from train_procgen.core.learner import MAIN_LEARNER
from train_procgen.core.runner import Runner, Sampler
from train_procgen.core.worker import Worker
from train_procgen.envs.factory import make_env
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.methods.base import Algorithm
from train_procgen.methods.parts import wrap, wrappers_of
from train_procgen.networks.compute import CPU
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.spec import LEARNER, RunSpec
from train_procgen.settings.training import SCHEDULED
from train_procgen.storage.record import Ending, Inexact
from train_procgen.training.results import (
    NO_MORE_STEPS,
    add_columns,
    advantages_of,
    checked_progress,
    rewards_of,
)

PhaseProgress = tuple[int, int] | None  # how much of an extra phase is done; None once it is over


class Trainer:
    """Starts after `done` updates, from the `progress` that a checkpoint stored, if any.

    It `is_extended` if its budget has changed since that checkpoint.
    Without `env`, it makes the environment that the settings describe. `inexact` lists what this
    rank could not restore. `ending` is set on all ranks once a part on any has called `end_run`.
    """

    def __init__(
        self,
        agent: Agent,
        spec: RunSpec,
        env: VecEnv | None = None,
        done: int = 0,
        progress: State | None = None,
        *,
        is_extended: bool = False,
    ) -> None:
        self.agent, self.spec, self.update = agent, spec, done
        self.inexact: list[Inexact] = []
        self.ending: Ending | None = None
        self._can_resume, self._is_extended = env is None, is_extended
        self._worker, self._algorithm = agent.worker, agent.algorithm
        group = self._group = agent.worker.group
        self._phase_done_before = done if progress and progress.get("phase_is_over") else None
        # On CPUs the learners wait for the test workers, so that a run repeats exactly.
        self._is_racing = group.has_test_workers and any(
            group.world.exchange(group.is_learner and is_on_a_gpu(agent.worker))
        )
        # The parts' state comes first, as their wrappers may read it.
        state = self._restore_agent(progress) if progress else None
        with agent.worker.on_device():
            self._sampler, self.runner = self._make_runner(env or self._make_env())
        for attributes in agent.attributes.values():  # `wrap_env` may have made more objects
            attributes.adopt()
        agent.policy.watched += self.runner.attributes
        if state:
            self._restore_episodes(state)

    @property
    def is_finished(self) -> bool:
        return self.ending is not None or self.update >= self.spec.updates

    def run_update(self, on_phase: Callable[[PhaseProgress], None] = lambda _: None) -> Metrics:
        """Do the next update, and return this rank's columns. All ranks call this together.

        `on_phase` is called at each point of an extra phase at which the run can be saved.
        """
        group, config, start = self._group, self.spec.config, time.perf_counter()
        self.agent.schedules.move_to(1 - self.update / self.spec.updates)
        idle = self._worker.stopwatch.timing("allreduce")  # all time that no inner block claims
        with self._worker.on_device(), idle:
            has_phase = type(self._algorithm).extra_phase is not Algorithm.extra_phase
            if has_phase and self.update != self._phase_done_before:
                self._run_extra_phase(on_phase)
            positions = _global_random_positions()
            race = group.world.racing(sets_the_pace=group.is_learner)
            pace = race if self._is_racing else nullcontext(lambda: False)
            with group.world.together(), pace as is_late, group.peers.together():
                metrics = self._collect_and_learn(is_late)
            # Test workers need this. It also keeps learners identical on hosts that round apart.
            self._worker.share_weights(expects_same=True)
            requests = filter(None, group.world.exchange(self.agent.end_request))
        if self._can_resume and positions != _global_random_positions():
            warnings.warn(
                "an update drew from the global generator of np.random or random, which is not "
                "saved, so the run will not resume exactly: use self.rng",
                stacklevel=1,
            )
        self.update += 1
        self.ending = next((Ending(self.update, *request) for request in requests), None)
        if config.has_linear_schedule:
            logged = SCHEDULED if config.ent_coef_schedule == "linear" else ("lr", "cliprange")
            metrics |= {f"misc/{name}": self.agent.schedules.current(name) for name in logged}
        return {
            **self.runner.monitor.recent_means(),
            "fps": int(config.batch / (time.perf_counter() - start)),
            **metrics,
            "misc/nupdates": self.update,
            "misc/serial_timesteps": self.update * config.nsteps,
            "misc/total_timesteps": self.update * config.batch,
            "misc/global_timesteps": self.update * self.spec.global_batch,
        }

    def collect(self, is_late: Callable[[], bool] = lambda: False) -> Batch:
        """Play a rollout, and return it with its rewards to learn from, advantages and returns."""
        worker = self._worker
        rollout = self.runner.run(worker.poll, is_late)
        if self._sampler.store:
            rollout = LazyBatch(rollout, obs=self._sampler.store.rollout())
        if "next_obs" in self.agent.needs:
            last = worker.network.normalizer(self.runner.memory.obs)
            rollout["next_obs"] = np.concatenate([rollout["obs"][:, 1:], last[:, None]], axis=1)
        with worker.stopwatch.timing("gradient"):
            for addon in self.agent.addons if self._group.is_learner else ():
                rollout["rewards"] = rewards_of(addon, rollout)
            rollout |= advantages_of(self._algorithm, rollout)
        return rollout

    def export_state(self) -> State:
        """A copy of all that this rank needs to continue, besides the weights and optimizers."""
        buffer = {"buffer": self._algorithm.buffer.export_state()}
        return self.agent.export_state() | self.runner.export_state() | buffer

    def _run_extra_phase(self, on_phase: Callable[[PhaseProgress], None]) -> None:
        group, has_run = self._group, False
        steps = self._algorithm.extra_phase() if group.is_learner else iter(())
        if not isinstance(steps, Iterator):
            raise UsageError(f"{type(self._algorithm).__name__}.extra_phase must be a generator")
        timing = self._worker.stopwatch.timing
        while True:
            with group.world.together(), group.peers.together(), timing("gradient"):
                own = checked_progress(self._algorithm, next(steps, NO_MORE_STEPS))
            if (progress := group.world.broadcast(own)) is None:
                break
            has_run = True
            on_phase(progress)
        if has_run:
            self._worker.share_weights(expects_same=True)
            on_phase(None)

    def _collect_and_learn(self, is_late: Callable[[], bool]) -> Metrics:
        worker, algorithm = self._worker, self._algorithm
        is_kept = self._group.is_learner and algorithm.buffer.capacity
        start = self.runner.export_state() if is_kept else None
        rollout = self.collect(is_late)
        with worker.stopwatch.timing("gradient"):
            if self._group.is_learner:
                metrics = self._learn(rollout)
            else:
                played = rollout["dones"].shape[1]
                metrics = {"misc/rollout_steps": played} if self._is_racing else {}
                add_columns(metrics, algorithm.test_metrics(rollout), algorithm, "test_metrics")
        if start:
            algorithm.buffer.append(rollout, start)
        fit = explained_variance(rollout["values"], rollout["returns"])
        return metrics | {"misc/explained_variance": fit}

    def _learn(self, rollout: Batch) -> Metrics:
        metrics: Metrics = {}
        learner = self.agent.learners[MAIN_LEARNER]
        learner.gradient_norm_sum, steps_before = 0.0, learner.steps
        add_columns(metrics, self._algorithm.update(rollout), self._algorithm, "update")
        if steps := learner.steps - steps_before:
            metrics.setdefault("misc/grad_norm", learner.gradient_norm_sum / steps)
        for addon in self.agent.addons:
            add_columns(metrics, addon.after_update(rollout), addon, "after_update")
        self._worker.network.normalizer.pool(self._worker.gather)
        return metrics

    def _stream(self, name: str) -> np.random.Generator:
        return self._group.random_stream(self.spec.config.seed, name, self.update)

    def _make_env(self) -> VecEnv:
        config, threads = self.spec.config, self._worker.policy.compute.threads
        levels = config if self._group.is_learner else config.on_levels(0, 0)
        seed = int(self._stream("games").integers(LEVEL_LIMIT))
        return make_env(levels, config.num_envs, seed, threads=threads)

    def _make_runner(self, env: VecEnv) -> tuple[Sampler, Runner]:
        worker, config, is_learner = self._worker, self.spec.config, self._group.is_learner
        sampler = Sampler(
            self.agent.policy,
            worker.rng,
            worker.dropout,
            keeps_masks=config.dropout_masks == "rollout",
            updates_normalizer=is_learner,
            deterministic=worker.network.spec.greedy and not is_learner,
            keeps_logits="logits" in self.agent.needs,
        )
        own_wrapper = partial(wrap, self._algorithm, self._stream("the algorithm's wrapper"))
        runner = Runner(
            env,
            sampler,
            config.nsteps,
            wrappers=wrappers_of(self.agent.addons, self._stream, evaluating=not is_learner),
            outermost=own_wrapper if is_learner else lambda env: env,
            needs=self.agent.needs,
            stopwatch=worker.stopwatch,
            trains=is_learner,
        )
        if (shape := runner.memory.obs.shape[1:]) != worker.network.obs_shape:
            names = " and ".join(type(wrapper).__name__ for wrapper in runner.wrappers)
            raise UsageError(
                f"the environment inside {names} has observations of {shape}, and the network "
                f"takes {worker.network.obs_shape}. An add-on that changes them needs "
                "wraps_evaluation"
            )
        if is_learner and worker.policy.compute.xla:
            first = in_32_bits({"obs": worker.network.normalizer(runner.memory.obs)})["obs"]
            sampler.store = FrameStore(worker.policy.compute.device, first, config.nsteps)
        return sampler, runner

    def _restore_agent(self, progress: State) -> State:
        """Restore the agent's share of this rank's stored state, and return that state.

        If the run had other ranks before, this rank inherits the statistics of a former rank, and
        starts new episodes with new random streams.
        """
        group, roles, states = self._group, progress["roles"], progress["ranks"]
        self.inexact += map(Inexact, progress.get("inexact", ()))
        has_same_ranks = tuple(roles) == group.roles
        role = group.role if group.role in roles else LEARNER
        former = [state for its, state in zip(roles, states, strict=True) if its == role]
        state: State = former[group.peers.rank % len(former)]
        mid_episode = has_same_ranks and state["env"] is not None
        if not has_same_ranks or self._is_extended:
            self._require_same_setup(state, mid_episode, not has_same_ranks)
        self.agent.restore_state(state, mid_episode=mid_episode)
        if has_same_ranks:
            self.inexact += [] if mid_episode else [Inexact("generated assets")]
            return state
        self._worker.streams.restart(self.update)
        self.inexact.append(Inexact("ranks", len(roles), len(group.roles)))
        episodes = state["episodes"] if role == group.role else {"recent": []}
        return state | {"env": None, "episodes": episodes}

    def _require_same_setup(self, state: State, mid_episode: bool, has_other_ranks: bool) -> None:
        """Refuse a value that may follow from the budget or the ranks, now that they changed."""
        group = self._group
        own = self.agent.made_otherwise(state, mid_episode=mid_episode) if group.is_learner else []
        if names := dict.fromkeys(name for each in group.world.exchange(own) for name in each):
            change = "other ranks" if has_other_ranks else "a larger budget"
            raise UsageError(
                f"--resume cannot go on with {change}, as setup now makes another value of "
                f"{', '.join(names)} than it first did. Resume the run as it was, or start a new "
                "run from it with --load_path"
            )

    def _restore_episodes(self, state: State) -> None:
        stored = state.get("buffer", [])
        if state["env"] is None:
            self.inexact += [Inexact("buffer")] if stored else []
        elif not self._algorithm.buffer.restore_state(stored, self.runner):
            self.inexact.append(Inexact("buffer replay"))
        # Making the wrappers and replaying the buffer may have changed the parts' state again.
        unrestored = (
            [] if state["env"] is None else self.agent.restore_state(state, mid_episode=True)
        )
        if not self.runner.restore_state(state):
            self.inexact.append(Inexact("environment"))
        self.inexact += [Inexact("attribute", name) for name in unrestored + self.runner.unrestored]


def is_on_a_gpu(worker: Worker) -> bool:
    return worker.policy.compute.device != CPU


def _global_random_positions() -> tuple[object, ...]:
    _, key, *rest = np.random.get_state()
    return np.asarray(key).tobytes(), rest, random.getstate()


def explained_variance(values: Array, returns: Array) -> float:
    """1 - Var(returns - values) / Var(returns), or nan if the returns do not vary."""
    variance = float(returns.var())
    return 1 - float((returns - values).var()) / variance if variance else float("nan")
