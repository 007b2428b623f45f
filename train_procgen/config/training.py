"""The options of a training run. The first line of a group's docstring heads it in `--help`."""

from dataclasses import dataclass, replace

from train_procgen.config import games
from train_procgen.config.kinds import (
    Choice,
    CommaList,
    Location,
    Pattern,
    Real,
    Switch,
    Truth,
    Whole,
)
from train_procgen.config.options import Options, option
from train_procgen.config.presets import PRESETS
from train_procgen.errors import UsageError

LEVEL = Whole(0, games.LEVEL_LIMIT - 1)
SEED = Whole(0, 2**64 - 1)
DROP_RATE = Real(0, 1, "[)")
EPISODES = Whole(1, 1_000_000)


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Options):
    """The game."""

    env_name: str = option(
        "coinrun", CommaList(Choice(games.GAMES)), f"one or more of {', '.join(games.GAMES)}"
    )
    distribution_mode: str = option("hard", Choice(tuple(games.GAMES_BY_MODE)), "level difficulty")
    num_levels: int = option(0, Whole(0, games.LEVEL_LIMIT), "how many levels; 0 is unlimited")
    start_level: int = option(0, LEVEL, "the seed of the first level")
    paint_vel_info: bool = option(False, Truth(), "paint the agent's velocity into the frame")
    use_backgrounds: bool = option(True, Truth(), "draw backgrounds rather than black")
    restrict_themes: bool = option(False, Truth(), "use one theme per game")
    use_monochrome_assets: bool = option(False, Truth(), "draw plain rectangles for sprites")
    use_generated_assets: bool = option(False, Truth(), "draw randomly generated sprites")
    center_agent: bool = option(True, Truth(), "centre the view on the agent")
    use_sequential_levels: bool = option(False, Truth(), "a won level leads on to another")

    def __post_init__(self) -> None:
        super().__post_init__()
        for game in self.games:
            self._check_game(game)
        if self.distribution_mode == "exploration":
            self._check_exploration()
        if self.start_level + self.num_levels > games.LEVEL_LIMIT:
            raise UsageError(
                f"--start_level {self.start_level} with --num_levels {self.num_levels} overflows "
                f"Procgen's level seeds: their sum may be at most {games.LEVEL_LIMIT}"
            )

    def _check_game(self, game: str) -> None:
        modes = [mode for mode, offered in games.GAMES_BY_MODE.items() if game in offered]
        if self.distribution_mode not in modes:
            raise UsageError(
                f"--distribution_mode {self.distribution_mode} is not a mode of {game}: "
                f"use one of {', '.join(modes)}"
            )

    def _check_exploration(self) -> None:
        if len(self.games) > 1:
            raise UsageError(
                f"--env_name {self.env_name} is not allowed in exploration mode: name one game"
            )
        for name in ("num_levels", "start_level"):
            if value := getattr(self, name):
                raise UsageError(
                    f"--{name} {value} is not allowed in exploration mode, which plays one fixed "
                    "level: use 0, or --distribution_mode hard"
                )

    @property
    def games(self) -> list[str]:
        return self.env_name.split(",")

    @property
    def levels(self) -> range:
        """The seeds that Procgen draws from. With unlimited levels it ignores `start_level`."""
        if self.distribution_mode == "exploration":
            level = games.EXPLORATION_LEVELS[self.env_name]
            return range(level, level + 1)
        if self.num_levels == 0:
            return range(games.LEVEL_LIMIT)
        return range(self.start_level, self.start_level + self.num_levels)

    def on_levels(self, start_level: int, num_levels: int) -> "EnvConfig":
        """The same game on other levels. Exploration mode is hard mode on one of them."""
        mode = "hard" if self.distribution_mode == "exploration" else self.distribution_mode
        env = EnvConfig.pick(vars(self))
        return replace(env, distribution_mode=mode, start_level=start_level, num_levels=num_levels)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Options):
    """The algorithm."""

    nsteps: int = option(256, Whole(), "steps per environment in each rollout")
    nminibatches: int = option(8, Whole(), "minibatches per epoch")
    noptepochs: int = option(3, Whole(), "epochs per update")
    lr: float = option(5e-4, Real(), "Adam's learning rate")
    cliprange: float = option(0.2, Real(), "how far the ratio and the value may move unclipped")
    clip_vf: bool = option(True, Truth(), "clip the value loss")
    gamma: float = option(0.999, Real(0, 1), "the discount")
    lam: float = option(0.95, Real(0, 1), "the lambda of generalised advantage estimation")
    ent_coef: float = option(0.01, Real(), "the weight of the entropy bonus")
    vf_coef: float = option(0.5, Real(), "the weight of the value loss")
    max_grad_norm: float | None = option(
        0.5, Real(ends="(]"), "clip the gradient's global norm to this, or none", none_allowed=True
    )
    reward_gamma: float = option(0.99, Real(0, 1), "the discount of the reward scaler")
    dropout: float = option(
        0.0,
        DROP_RATE,
        "the share of activations DROPPED in each residual block. TensorFlow 1's figure was the "
        "share KEPT: 0.7 there is 0.3 here",
    )
    dropout_masks: str = option(
        "rollout",
        Choice(("rollout", "fresh")),
        "rollout: a sample keeps its mask through the update; fresh: new masks in every pass",
    )


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(Options):
    """The hardware."""

    precision: str = option(
        "auto",
        Choice(("auto", "float32", "bfloat16")),
        "auto is bfloat16 on a CPU that has its instructions, and float32 elsewhere",
        may_change=True,
    )
    device: str = option(
        "auto",
        Pattern(r"auto|cpu|gpu(:\d{1,3})?", "auto|cpu|gpu|gpu:N", "auto, cpu, gpu or gpu:N"),
        "auto and gpu deal a host's GPUs to its ranks in turn",
        may_change=True,
    )
    microbatch_size: int | None = option(
        None,
        Whole(),
        "frames per pass through the network (default: cache-sized on a CPU, all on a GPU)",
        may_change=True,
    )
    xla: bool = option(
        False, Truth(), "take the GPU's XLA-compiled path on a CPU too", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig(Options):
    """The experiment."""

    preset: str | None = option(
        None,
        Choice(tuple(PRESETS)),
        "one of the paper's experiments, split over the ranks; other flags override it",
        may_change=True,  # what it expands to is compared instead
    )
    num_envs: int = option(64, Whole(), "environments per rank", may_change=True)
    test_worker_interval: int = option(
        0, Whole(0), "every Nth rank plays unlimited levels and does not learn", may_change=True
    )
    timesteps_per_proc: int = option(
        50_000_000, Whole(), "the budget of each learner", alias="total_timesteps", may_change=True
    )
    global_timesteps: int | None = option(
        None, Whole(), "the budget over all learners, in place of the above", may_change=True
    )
    seed: int | None = option(None, SEED, "fixes the whole run (default: drawn and recorded)")
    load_path: str | None = option(
        None, Location(), "start from the weights, and optimiser if stored, of a run or checkpoint"
    )


@dataclass(frozen=True, kw_only=True)
class FolderConfig(Options):
    """The run folder."""

    log_dir: str | None = option(
        None, Location(), "where the run goes (default: a new folder under logs/)", may_change=True
    )
    resume: bool = option(
        False, Switch(), "go on from the newest checkpoint in --log_dir, if any", may_change=True
    )
    save_interval: int | None = option(
        None,
        Whole(0),
        "updates between checkpoints; 0 saves only at the end (default: every five minutes)",
        may_change=True,
    )
    keep_checkpoints: int | None = option(
        None,
        Whole(0),
        "keep the newest N and the best; 0 keeps all (default: all with --save_interval, else 5)",
        may_change=True,
    )
    max_hours: float | None = option(
        None, Real(ends="(]"), "after this long, save and exit with code 75", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Options):
    """Evaluation while training."""

    eval_interval: int = option(
        0, Whole(0), "updates between evaluations; 0 is never", may_change=True
    )
    eval_episodes: int = option(100, EPISODES, "episodes on unseen and on training levels, each")
    best_by: str = option(
        "mean", Choice(("mean", "mean_minus_std")), "the score that chooses the best checkpoint"
    )
    video_best: bool = option(False, Truth(), "record a video of each new best", may_change=True)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    ValidationConfig, FolderConfig, ComputeConfig, PPOConfig, ExperimentConfig, EnvConfig
):
    """All that a run is set up with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch % self.nminibatches:
            raise UsageError(
                f"--nminibatches {self.nminibatches} must divide the batch of {self.batch} "
                f"(--num_envs {self.num_envs} x --nsteps {self.nsteps})"
            )
        if self.num_envs % len(self.games):
            raise UsageError(
                f"--num_envs {self.num_envs} must be a multiple of the {len(self.games)} games "
                f"in --env_name {self.env_name}"
            )
        if self.video_best and not self.eval_interval:
            raise UsageError("--video_best needs --eval_interval, which finds the best")

    @property
    def batch(self) -> int:
        """Steps per rank in one update."""
        return self.num_envs * self.nsteps
