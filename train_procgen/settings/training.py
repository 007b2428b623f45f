"""The options of a training run, in the groups that `--help` shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from train_procgen.errors import UsageError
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
from train_procgen.settings.network import CONVOLUTIONAL, MLP, NetworkConfig
from train_procgen.settings.options import Options, Scope, option
from train_procgen.settings.presets import PresetNames
from train_procgen.settings.user_code import ALGORITHMS, OPTIMIZERS, ChoiceOrFunction

STAT_NAMES = ("policy_loss", "value_loss", "policy_entropy", "approxkl", "clipfrac")
SCHEDULED = ("lr", "cliprange", "ent_coef")
BUDGETS = ("timesteps_per_proc", "global_timesteps")
DERIVED = ("part_options", "evaluation_addons", "origin", "code")  # the settings that have no flag
ADDON = ChoiceOrFunction((), "Class")
DROP_RATE = Real(0, 1, "[)")
SEED = Whole(0, 2**64 - 1)
EPISODES = Whole(1, 1_000_000)
LABEL = Pattern(
    r"(?!\s)[^\x00-\x1f\x7f\ud800-\udfff]{1,100}", "NAME", "one line of up to 100 characters"
)
ACCEPT_CODE_CHANGE = (
    "go on although your code has changed since training, as the change alters no result; this "
    "is recorded"
)
_SCHEDULE = Choice(("constant", "linear"))
_REGULARIZER_COEFS = {"l2": 1e-4, "drac": 0.1}
_MOST_REPLAYED_LEVELS = 100_000  # choosing a level takes time in proportion to their number
_launch_option = partial(option, scope=Scope.LAUNCH)


@dataclass(frozen=True, kw_only=True)
class FileConfig(Options):
    """Settings from a file."""

    config: str | None = option(
        None, Location(), "a TOML file of these flags, or a run's config.json; flags override it"
    )


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig(Options):
    """The experiment."""

    # Runs are not compared by the first five, but by what those add up to: see identity.py.
    preset: str | None = _launch_option(
        None,
        PresetNames(),
        "one of the paper's experiments, divided among the ranks, or a recipe (a2c or fast), or "
        "one of each; other flags override a preset",
    )
    num_envs: int = _launch_option(64, Whole(), "environments per rank")
    test_worker_interval: int = _launch_option(
        0, Whole(0), "make every Nth rank a test worker, which plays unlimited levels; 0 is none"
    )
    timesteps_per_proc: int = _launch_option(
        50_000_000, Whole(), "the environment steps of each learner", alias="total_timesteps"
    )
    global_timesteps: int | None = _launch_option(
        None, Whole(), "the environment steps of all learners, in place of --timesteps_per_proc"
    )
    seed: int | None = option(
        None, SEED, "the seed of all randomness (default: drawn, and recorded)", scope=Scope.RUN
    )
    label: str | None = option(
        None, LABEL, "the method's name in figures and tables", scope=Scope.COURSE
    )
    load_path: str | None = option(
        None,
        Location(),
        "start from this run or checkpoint: its weights, its game and levels, and its optimizer's "
        "state if the optimizer is the same",
        scope=Scope.RUN,
    )


@dataclass(frozen=True, kw_only=True)
class FolderConfig(Options):
    """The run folder."""

    log_dir: str | None = _launch_option(
        None, Location(), "the folder for logs and checkpoints (default: a new one under logs/)"
    )
    resume: bool = _launch_option(
        False, Switch(), "continue from the newest checkpoint in --log_dir, if there is one"
    )
    accept_code_change: bool = _launch_option(False, Switch(), ACCEPT_CODE_CHANGE)
    save_interval: int | None = _launch_option(
        None,
        Whole(0),
        "updates between checkpoints; 0 saves only at the end (default: every five minutes)",
    )
    keep_checkpoints: int | None = _launch_option(
        None,
        Whole(0),
        "keep the newest N and the best; 0 keeps all (default: all with --save_interval, else 5)",
    )
    max_hours: float | None = _launch_option(
        None, Real(ends="(]"), "after this many hours, save and exit with code 75"
    )
    wandb_project: str | None = _launch_option(
        None,
        Pattern(r"[^/\\#?%:]{1,128}", "NAME", "up to 128 characters, without / \\ # ? % or :"),
        "also log to this project on Weights & Biases (needs the wandb extra), or none",
        can_be_off=True,
    )


@dataclass(frozen=True, kw_only=True)
class MethodConfig(Options):
    """The method."""

    algorithm: str = option(
        "ppo2",
        ChoiceOrFunction(ALGORITHMS, "Class"),
        "the learning algorithm; ppg, daac and idaac replace some of the defaults below",
    )
    addon: tuple[str, ...] | None = option(
        None,
        Listed(ADDON, repeatable=True),
        "your own changes to the algorithm; --help then lists their options too",
    )


@dataclass(frozen=True, kw_only=True)
class UpdateConfig(Options):
    """The rollout and the update."""

    nsteps: int = option(256, Whole(), "steps per environment in each rollout")
    nminibatches: int = option(8, Whole(), "minibatches per epoch")
    noptepochs: int = option(3, Whole(), "epochs per update")
    lr: float = option(5e-4, Real(), "the learning rate")
    cliprange: float = option(0.2, Real(), "PPO's clipping parameter, also used to clip the value")
    gamma: float = option(0.999, Real(0, 1), "the discount factor")
    lam: float = option(0.95, Real(0, 1), "the lambda of generalized advantage estimation")
    scale_rewards: bool = option(
        True, Truth(), "divide rewards by the running deviation of the return, and clip them to 10"
    )
    reward_gamma: float = option(0.99, Real(0, 1), "the discount factor used to scale rewards")
    lr_schedule: str = option(
        "constant", _SCHEDULE, "the schedule of the learning rate; linear decays to 0"
    )
    cliprange_schedule: str = option(
        "constant", _SCHEDULE, "the schedule of the clip range; linear decays to 0"
    )
    ent_coef_schedule: str = option(
        "constant", _SCHEDULE, "the schedule of the entropy coefficient; linear decays to 0"
    )
    target_kl: float | None = option(
        None, Real(ends="(]"), "end an update early once a minibatch's approxkl exceeds this"
    )

    @property
    def has_linear_schedule(self) -> bool:
        return "linear" in (getattr(self, f"{name}_schedule") for name in SCHEDULED)


@dataclass(frozen=True, kw_only=True)
class LossConfig(Options):
    """The loss and the optimizer."""

    clip_vf: bool = option(True, Truth(), "clip the value loss")
    ent_coef: float = option(0.01, Real(), "the weight of the entropy bonus")
    vf_coef: float = option(0.5, Real(), "the weight of the value loss")
    max_grad_norm: float | None = option(
        0.5, Real(ends="(]"), "clip the gradient's global norm to this, or none", can_be_off=True
    )
    dropout: float = option(
        0.0,
        DROP_RATE,
        "the share of activations DROPPED in each residual block. TensorFlow 1's figure was the "
        "share KEPT: 0.7 there is 0.3 here",
    )
    dropout_masks: str = option(
        "rollout",
        Choice(("rollout", "fresh")),
        "rollout trains each sample with the mask that it was collected with; fresh draws new "
        "masks in every pass",
    )
    optimizer: str = option(
        "adam",
        ChoiceOrFunction(OPTIMIZERS, "Class"),
        "adam and rmsprop compute as in TensorFlow 1, and torch_adam as in PyTorch; muon "
        "orthogonalizes the steps of the trunk's kernels",
    )
    weight_decay: float = option(
        0.0, Real(), "each step shrinks all weights but the biases by this times the learning rate"
    )
    policy_loss: str = option(
        "clipped",
        Choice(("clipped", "plain")),
        "PPO's clipped objective, or the plain policy gradient loss",
    )
    standardize_advantages: bool = option(
        True, Truth(), "normalize the advantages in each minibatch"
    )
    training_mode: bool = option(
        True,
        Truth(),
        "update your own Keras network in training mode, so that its dropout, batch normalization "
        "and regularizers take effect",
    )
    regularizer: tuple[str, ...] | None = option(
        None,
        Listed(ChoiceOrFunction(tuple(_REGULARIZER_COEFS)), repeatable=True),
        "terms to add to the loss",
    )
    regularizer_coef: tuple[float, ...] | None = option(
        None,
        Listed(Real(), repeatable=True),
        "the weight of each regularizer (default: 1e-4 for l2, 0.1 for drac, 1 for your own)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names, coefs = self.regularizer or (), self.regularizer_coef
        if coefs and len(coefs) != len(names):
            raise UsageError(
                f"--regularizer_coef has {len(coefs)} weight(s) for the {len(names)} term(s) of "
                "--regularizer: give one for each"
            )
        columns = [*STAT_NAMES, *(name.rpartition(":")[2] for name in names)]
        if len(set(columns)) < len(columns):
            raise UsageError(
                f"--regularizer {' '.join(names)} would log two terms under one name: each "
                "function needs a name of its own"
            )

    @property
    def regularizers(self) -> dict[str, float]:
        """The weight of each term, by its name."""
        names = self.regularizer or ()
        coefs = self.regularizer_coef or [_REGULARIZER_COEFS.get(name, 1.0) for name in names]
        return dict(zip(names, coefs, strict=True))


@dataclass(frozen=True, kw_only=True)
class CurriculumConfig(Options):
    """The order of levels."""

    curriculum: str = option(
        "uniform",
        Choice(("uniform", "plr")),
        "how training levels are drawn; plr is Prioritized Level Replay",
    )
    plr_temperature: float = option(
        0.1, Real(ends="(]"), "level replay's temperature T: a level's weight is rank^(-1 / T)"
    )
    plr_staleness: float = option(
        0.1, Real(0, 1), "the share of level replay's draws that favour long unplayed levels"
    )


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Options):
    """Evaluation while training."""

    eval_interval: int = _launch_option(0, Whole(0), "updates between evaluations; 0 is never")
    eval_episodes: int = option(
        100,
        EPISODES,
        "episodes on held-out levels, and as many on the training levels",
        scope=Scope.VALIDATION,
    )
    best_by: str = option(
        "mean",
        Choice(("mean", "mean_minus_std")),
        "the score that chooses the best checkpoint",
        scope=Scope.VALIDATION,
    )
    video_best: bool = _launch_option(False, Truth(), "record a video of each new best checkpoint")


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(Options):
    """The hardware."""

    precision: str = option(
        "auto",
        Choice(("auto", "float32", "tf32", "bfloat16")),
        "auto is float32, or on a resume the run's own precision; tf32 uses a GPU's tensor cores",
        scope=Scope.COURSE,
    )
    kernel: str = _launch_option(
        "auto",
        Choice(("auto", "native", "tensorflow")),
        "what computes IMPALA's convolutions; auto is the native C kernel wherever that can run",
    )
    device: str = _launch_option(
        "auto",
        Pattern(r"auto|cpu|gpu(:\d{1,3})?", "auto|cpu|gpu|gpu:N", "auto, cpu, gpu or gpu:N"),
        "where to compute; with auto or gpu, a host's GPUs are assigned to its ranks in turn",
    )
    microbatch_size: int | None = _launch_option(
        None,
        Whole(),
        "frames per pass through the network (default: what fits in a CPU's cache, or on a GPU)",
    )
    xla: bool = _launch_option(False, Truth(), "compile with XLA on a CPU too, as on a GPU")

    @property
    def allows_gpu(self) -> bool:
        return self.device != "cpu" and self.kernel != "native"

    def precision_for(self, network: str) -> str:
        """The precision that a network gets. Only convolutions use bfloat16, so no MLP does."""
        is_idle = self.precision == "bfloat16" and network == MLP
        return "float32" if self.precision == "auto" or is_idle else self.precision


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
    """All of a run's settings. Those below have no flags, as they follow from the others."""

    part_options: Mapping[str, Any] | None = _launch_option(
        None, Table(), "the options of the algorithm and the add-ons"
    )
    evaluation_addons: tuple[str, ...] | None = _launch_option(
        None, Listed(ADDON), "the add-ons whose wrappers also apply in evaluation"
    )
    origin: Mapping[str, Any] | None = _launch_option(
        None, Table(), "a description of the weights of --load_path, and of learn's environment"
    )
    code: Mapping[str, Any] | None = _launch_option(
        None, Table(), "the fingerprints of the user's code, by flag and name"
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
            raise UsageError("--video_best needs --eval_interval, which finds the best checkpoint")
        if self.lstm and self.num_envs % self.nminibatches:
            raise UsageError(
                f"--nminibatches {self.nminibatches} must divide --num_envs {self.num_envs} with "
                "--lstm, whose minibatches are whole environments"
            )
        if self.dropout and self.network not in CONVOLUTIONAL:
            raise UsageError(
                f"--dropout is for impala or impoola, not for --network {self.network}"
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

    @property
    def batch(self) -> int:
        """The environment steps of one rank in one update."""
        return self.num_envs * self.nsteps


FLAGS = {name: field for name, field in TrainConfig.fields().items() if name not in DERIVED}
