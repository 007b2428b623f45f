"""The options of a training run. The first line of a group's docstring heads it in `--help`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.algorithm import ADDON, LossConfig, MethodConfig, UpdateConfig
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.kinds import (
    Choice,
    Listed,
    Location,
    Pattern,
    Real,
    Switch,
    Table,
    Truth,
    Whole,
)
from train_procgen.settings.network import CONVOLUTIONAL, NetworkConfig
from train_procgen.settings.options import Options, option
from train_procgen.settings.presets import PresetNames

_MOST_REPLAYED_LEVELS = 100_000  # choosing one takes time in proportion
SEED = Whole(0, 2**64 - 1)
EPISODES = Whole(1, 1_000_000)
LABEL = Pattern(
    r"(?!\s)[^\x00-\x1f\x7f\ud800-\udfff]{1,100}", "NAME", "one line of up to 100 characters"
)
DERIVED = ("part_options", "evaluation_addons", "origin")  # the settings that have no flag


@dataclass(frozen=True, kw_only=True)
class FileConfig(Options):
    """Settings from a file."""

    config: str | None = option(
        None, Location(), "a TOML file of these flags, or a run's config.json; flags override it"
    )


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(Options):
    """The hardware."""

    precision: str = option(
        "auto",
        Choice(("auto", "float32", "tf32", "bfloat16")),
        "auto is float32, unless the native kernel is not in use and the CPU has bfloat16; tf32 "
        "uses a GPU's tensor cores",
        may_change=True,
    )
    kernel: str = option(
        "auto",
        Choice(("auto", "native", "tensorflow")),
        "what computes IMPALA's convolutions; auto is the C kernel wherever that can run",
        may_change=True,
    )
    device: str = option(
        "auto",
        Pattern(r"auto|cpu|gpu(:\d{1,3})?", "auto|cpu|gpu|gpu:N", "auto, cpu, gpu or gpu:N"),
        "with auto or gpu, a host's GPUs are assigned to its ranks in turn",
        may_change=True,
    )
    microbatch_size: int | None = option(
        None,
        Whole(),
        "frames per pass through the network (default: cache-sized on a CPU, what fits on a GPU)",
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
        PresetNames(),
        "one of the paper's experiments, split over the ranks, or a2c, or one of each; other flags "
        "override them",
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
    label: str | None = option(
        None, LABEL, "the method's name in figures and tables", may_change=True
    )
    load_path: str | None = option(
        None, Location(), "start from the weights, and optimizer if stored, of a run or checkpoint"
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
    wandb_project: str | None = option(
        None,
        Pattern(r"[^/\\#?%:]{1,128}", "NAME", "up to 128 characters, without / \\ # ? % or :"),
        "also log to this project on Weights & Biases (needs the wandb extra), or none",
        none_allowed=True,
        may_change=True,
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
class CurriculumConfig(Options):
    """The order of levels."""

    curriculum: str = option(
        "uniform", Choice(("uniform", "plr")), "plr is Prioritized Level Replay"
    )
    plr_temperature: float = option(0.1, Real(ends="(]"), "a level's weight is rank^(-1 / this)")
    plr_staleness: float = option(0.1, Real(0, 1), "the share of choices that favour stale levels")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    CurriculumConfig,
    MethodConfig,
    NetworkConfig,
    ValidationConfig,
    FolderConfig,
    ComputeConfig,
    LossConfig,
    UpdateConfig,
    ExperimentConfig,
    EnvConfig,
):
    """All of a run's settings. Those below have no flags: they follow from the others."""

    part_options: Mapping[str, Any] | None = option(None, Table(), "the options of its parts")
    evaluation_addons: tuple[str, ...] | None = option(
        None, Listed(ADDON), "the add-ons whose wrappers the agent needs", may_change=True
    )
    origin: Mapping[str, Any] | None = option(
        None, Table(), "what sets its experiment apart, and no flag says", may_change=True
    )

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
        if self.lstm and self.num_envs % self.nminibatches:
            raise UsageError(
                f"--nminibatches {self.nminibatches} must divide --num_envs {self.num_envs} with "
                "--lstm, whose minibatches are whole environments"
            )
        if self.dropout and self.network not in CONVOLUTIONAL:
            raise UsageError(
                f"--dropout acts in IMPALA's residual blocks, which --network {self.network} lacks"
            )
        if self.addon and len(set(self.addon)) < len(self.addon):
            raise UsageError(f"--addon {' '.join(self.addon)} names one add-on twice")
        if self.curriculum == "plr":
            self._check_replay()

    def _check_replay(self) -> None:
        if not self.is_procgen:
            raise UsageError(f"--curriculum plr is for Procgen's games, not for {self.env_name}")
        if not 0 < self.num_levels <= _MOST_REPLAYED_LEVELS:
            raise UsageError(
                f"--curriculum plr needs --num_levels from 1 to {_MOST_REPLAYED_LEVELS}, not "
                f"{self.num_levels or 'unlimited levels'}"
            )
        for name, why in (
            ("use_generated_assets", "Procgen cannot then start an episode on a chosen level"),
            ("use_sequential_levels", "an episode would span several levels"),
        ):
            if getattr(self, name):
                raise UsageError(f"--curriculum plr is not allowed with --{name}: {why}")

    @classmethod
    def experiment_names(cls) -> list[str]:
        """The settings that runs of one experiment agree in, whatever their seeds and lengths."""
        fixed = [field.name for field in fields(cls) if not field.metadata["may_change"]]
        return [name for name in (*fixed, "num_envs", "precision") if name != "seed"]

    @property
    def batch(self) -> int:
        """Steps per rank in one update."""
        return self.num_envs * self.nsteps
