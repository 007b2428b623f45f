"""Evaluation while training, and the choice of the best checkpoint."""

from collections.abc import Callable
from pathlib import Path

from train_procgen.arrays import State
from train_procgen.config.plan import Plan
from train_procgen.config.rendering import RenderConfig
from train_procgen.evaluation.actors import Plain
from train_procgen.evaluation.episodes import Episode, play_shared
from train_procgen.evaluation.levels import LevelSet, level_sets, plan_episodes
from train_procgen.evaluation.scores import score
from train_procgen.ppo2.agent import Agent
from train_procgen.runs.files import replacing
from train_procgen.runs.folder import RunFolder

_VIDEO_STEPS = 1000


class Validator:
    """The learners share the episodes, which are the same ones each time.

    Each episode has a random stream of its own, so the training's are left untouched.
    """

    def __init__(self, agent: Agent, plan: Plan, folder: RunFolder | None, best: State | None):
        self.best = best  # its update and score; kept up to date on the root only
        self._agent, self._config, self._folder = agent, plan.config, folder
        self.video: Path | None = None  # that the last `run` made
        self._seed = plan.config.seed or 0

    def run(self, update: int, poll: Callable[[], None]) -> dict[str, float]:
        """Collective: the root's `eval_*` columns, if an evaluation is due."""
        interval, team = self._config.eval_interval, self._agent.team
        self.video = None
        if not interval or update % interval:
            return {}
        columns: dict[str, float] = {}
        with team.world.together():
            sets = level_sets(self._config) if team.is_learner else []
            played = [self._play(levels, poll) for levels in sets]
            if team.world.is_root:
                for levels, episodes in zip(sets, played, strict=True):
                    result = score(episodes, self._config.distribution_mode)
                    prefix = "eval_train" if levels.name == "train" else "eval"
                    columns[f"{prefix}_eprewmean"] = result.mean_return
                    columns[f"{prefix}_eprewstd"] = result.std_return or 0.0
                    columns[f"{prefix}_eplenmean"] = result.mean_length
                    if result.win_rate is not None:
                        columns[f"{prefix}_win_rate"] = result.win_rate
                # The last set is the unseen levels, where there are any.
                cautious = self._config.best_by == "mean_minus_std"
                merit = result.mean_return - cautious * (result.std_return or 0.0)
                if self.best is None or merit > self.best["score"]:
                    self.best = {"update": update, "score": merit}
                    self._film(update, sets[-1], poll)
        return columns

    def _play(self, levels: LevelSet, poll: Callable[[], None]) -> list[Episode]:
        tasks = plan_episodes(levels, self._config.eval_episodes, self._seed)
        return play_shared(self._agent.team.peers, tasks, Plain(self._agent), poll=poll)

    def _film(self, update: int, levels: LevelSet, poll: Callable[[], None]) -> None:
        if self._config.video_best and self._folder:
            from train_procgen.evaluation.video import record_video  # FFmpeg takes memory

            tasks = plan_episodes(levels, 1, self._seed)
            config = RenderConfig(output="best.mp4", max_steps=_VIDEO_STEPS)
            self.video = self._folder.video_path(update)
            with replacing(self.video) as scratch:
                record_video(self._agent, tasks, config, scratch, poll=poll)
