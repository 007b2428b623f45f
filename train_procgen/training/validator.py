"""Evaluation while training, and the choice of the best checkpoint."""

from pathlib import Path

from train_procgen.arrays import Metrics, State
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import Episode, play_on_ranks
from train_procgen.evaluation.levels import LevelSet, level_sets, plan_episodes
from train_procgen.evaluation.scores import score
from train_procgen.methods.agent import Agent
from train_procgen.settings.evaluation import AgentConfig, RenderConfig
from train_procgen.storage.files import replacing
from train_procgen.storage.folder import RunFolder

_VIDEO_STEPS = 1000


class Validator:
    """The learners divide the episodes among them, and play the same ones at each evaluation.

    Each episode has a random stream of its own, so evaluating does not change the training.
    """

    def __init__(self, agent: Agent, folder: RunFolder | None, best: State | None) -> None:
        self.best = best  # its update and score; only rank 0 keeps it up to date
        self.video: Path | None = None  # the one that the last `run` recorded
        self._agent, self._config, self._folder = agent, agent.config, folder
        self._seed = agent.config.seed or 0

    def run(self, update: int) -> Metrics:
        """Evaluate if it is due. All ranks call this, and rank 0 gets the `eval_*` columns."""
        interval, workers = self._config.eval_interval, self._agent.workers
        self.video = None
        if not interval or update % interval:
            return {}
        metrics: Metrics = {}
        with workers.world.together():
            sets = level_sets(self._config, self._agent.trained_on) if workers.is_learner else []
            played = [self._play(levels) for levels in sets]
            if workers.world.is_root:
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
                # The last set is the unseen levels, where there are any.
                cautious = self._config.best_by == "mean_minus_std"
                merit = result.mean_return - cautious * (result.std_return or 0.0)
                if self.best is None or merit > self.best["score"]:
                    self.best = {"update": update, "score": merit}
                    self._record_video(update, sets[-1])
        return metrics

    def _play(self, levels: LevelSet) -> list[Episode]:
        agent, tasks = self._agent, plan_episodes(levels, self._config.eval_episodes, self._seed)
        return play_on_ranks(
            agent.workers.peers, tasks, Actor(agent, None, agent.addons), agent.poll
        )

    def _record_video(self, update: int, levels: LevelSet) -> None:
        if self._config.video_best and self._folder:
            from train_procgen.evaluation.video import record_video  # FFmpeg takes memory

            tasks = plan_episodes(levels, 1, self._seed)
            actor = Actor(self._agent, AgentConfig(max_steps=_VIDEO_STEPS), self._agent.addons)
            self.video = self._folder.video_path(update)
            with replacing(self.video) as scratch:
                record_video(actor, tasks, RenderConfig(), scratch, self._agent.poll)
