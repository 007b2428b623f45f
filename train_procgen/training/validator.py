"""Evaluation while training, and the choice of the best checkpoint."""

from functools import partial
from pathlib import Path

from train_procgen.arrays import Metrics, State
from train_procgen.core.runner import Runner, Sampler
from train_procgen.envs.vec_env import VecEnv
from train_procgen.evaluation.actors import Actor, play_on_ranks
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.levels import LevelSet, plan_episodes, validation_sets
from train_procgen.evaluation.scores import score
from train_procgen.methods.agent import Agent
from train_procgen.methods.parts import logit_hooks, wrappers_of
from train_procgen.settings.evaluation import AgentConfig, RenderConfig
from train_procgen.settings.level_history import History
from train_procgen.storage.files import replacing
from train_procgen.storage.folder import RunFolder

_VIDEO_STEPS = 1000


class Validator:
    """The learners divide the episodes among them, and play the same ones at each evaluation.

    Each episode has a random stream of its own, so evaluating does not change the training.
    `eval_env` is the second environment that a caller of `learn` may give.
    """

    def __init__(
        self,
        agent: Agent,
        trained_on: History,
        folder: RunFolder | None,
        best: State | None,
        eval_env: VecEnv | None,
    ) -> None:
        self.best = best  # its update and score; only the root keeps it up to date
        self.video: Path | None = None  # the one that the last `run` recorded
        self._worker, self._addons, self._folder = agent.worker, agent.addons, folder
        self._config, self._trained_on = agent.worker.config, trained_on
        self._seed = self._config.seed or 0
        self._second_runner = self._runner_on(eval_env) if eval_env else None

    def run(self, update: int) -> Metrics:
        """Evaluate if it is due. All ranks call this, and the root gets the `eval_*` columns."""
        self.video = None
        if runner := self._second_runner:
            runner.run()
            return {f"eval_{name}": mean for name, mean in runner.monitor.recent_means().items()}
        interval, group = self._config.eval_interval, self._worker.group
        if not interval or update % interval:
            return {}
        metrics: Metrics = {}
        with group.world.together():
            sets = validation_sets(self._config, self._trained_on) if group.is_learner else []
            played = [self._play(levels) for levels in sets]
            if group.world.is_root:
                for levels, episodes in zip(sets, played, strict=True):
                    result = score(episodes, levels.env)
                    prefix = "eval_train" if levels.name == "train" else "eval"
                    metrics[f"{prefix}_eprewmean"] = result.mean_return
                    metrics[f"{prefix}_eprewstd"] = result.std_return or 0.0
                    metrics[f"{prefix}_eplenmean"] = result.mean_length
                    if result.capped_episodes:
                        metrics[f"{prefix}_capped_episodes"] = result.capped_episodes
                    if result.win_rate is not None:
                        metrics[f"{prefix}_win_rate"] = result.win_rate
                # The last set is the held-out levels, where there are any.
                cautious = self._config.best_by == "mean_minus_std"
                merit = result.mean_return - cautious * (result.std_return or 0.0)
                if self.best is None or merit > self.best["score"]:
                    self.best = {"update": update, "score": merit}
                    self._record_video(update, sets[-1])
        return metrics

    def _runner_on(self, env: VecEnv) -> Runner:
        """It plays one rollout per update, without dropout, and from random streams of its own."""
        stream = partial(self._worker.group.random_stream, self._config.seed)
        wrappers = wrappers_of(self._addons, lambda name: stream(f"eval_{name}"), evaluating=True)
        policy = self._worker.policy.with_hooks(logit_hooks(self._addons, evaluating=True))
        is_greedy = policy.network.spec.greedy
        sampler = Sampler(policy, stream("eval_env"), keeps_obs=False, deterministic=is_greedy)
        return Runner(env, sampler, self._config.nsteps, wrappers=wrappers)

    def _play(self, levels: LevelSet) -> list[Episode]:
        worker, tasks = self._worker, plan_episodes(levels, self._config.eval_episodes, self._seed)
        actor = Actor(worker.policy, AgentConfig(), self._addons)
        return play_on_ranks(worker.group.peers, tasks, actor, worker.poll)

    def _record_video(self, update: int, levels: LevelSet) -> None:
        if self._config.video_best and self._folder:
            from train_procgen.evaluation.video import Take, record_video  # FFmpeg takes memory

            [task] = plan_episodes(levels, 1, self._seed)
            actor = Actor(self._worker.policy, AgentConfig(max_steps=_VIDEO_STEPS), self._addons)
            self.video = self._folder.video_path(update)
            with replacing(self.video) as scratch:
                record_video([Take(actor, task)], RenderConfig(), scratch, self._worker.poll)
