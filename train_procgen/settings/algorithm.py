"""The options of the learning algorithm."""

from dataclasses import dataclass

from train_procgen.errors import UsageError
from train_procgen.settings.kinds import Choice, Listed, Real, Truth, Whole
from train_procgen.settings.options import Options, option
from train_procgen.settings.user_code import ChoiceOrFunction

STAT_NAMES = ("policy_loss", "value_loss", "policy_entropy", "approxkl", "clipfrac")
SCHEDULED = ("lr", "cliprange", "ent_coef")
ADDON = ChoiceOrFunction((), "Class")
DROP_RATE = Real(0, 1, "[)")
_SCHEDULE = Choice(("constant", "linear"))
_REGULARIZER_COEFS = {"l2": 1e-4, "drac": 0.1}


@dataclass(frozen=True, kw_only=True)
class MethodConfig(Options):
    """The method."""

    algorithm: str = option(
        "ppo2",
        ChoiceOrFunction(("ppo2", "ppg", "daac"), "Class"),
        "ppg and daac replace some defaults below with their authors'",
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
    cliprange: float = option(0.2, Real(), "how far the ratio and the value may move unclipped")
    gamma: float = option(0.999, Real(0, 1), "the discount")
    lam: float = option(0.95, Real(0, 1), "the lambda of generalised advantage estimation")
    reward_gamma: float = option(0.99, Real(0, 1), "the discount of the reward scaler")
    lr_schedule: str = option("constant", _SCHEDULE, "linear falls to zero at the budget's end")
    cliprange_schedule: str = option("constant", _SCHEDULE, "the same, for --cliprange")
    ent_coef_schedule: str = option("constant", _SCHEDULE, "the same, for --ent_coef")
    target_kl: float | None = option(
        None, Real(ends="(]"), "end an update's epochs once a minibatch's approxkl exceeds this"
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
        0.5, Real(ends="(]"), "clip the gradient's global norm to this, or none", none_allowed=True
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
        "rollout: a sample keeps its mask through the update; fresh: new masks in every pass",
    )
    optimizer: str = option("adam", Choice(("adam", "rmsprop")), "in TensorFlow 1's form")
    policy_loss: str = option(
        "clipped", Choice(("clipped", "plain")), "PPO's objective, or the plain policy gradient's"
    )
    standardize_advantages: bool = option(True, Truth(), "standardise them in each minibatch")
    training_mode: bool = option(
        False, Truth(), "let your own Keras network's dropout, batch statistics and losses act"
    )
    regularizer: tuple[str, ...] | None = option(
        None,
        Listed(ChoiceOrFunction(tuple(_REGULARIZER_COEFS)), repeatable=True),
        "terms to add to the loss",
    )
    regularizer_coef: tuple[float, ...] | None = option(
        None,
        Listed(Real(), repeatable=True),
        "the weight of each term (default: 1e-4 for l2, 0.1 for drac, 1 for your own)",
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
