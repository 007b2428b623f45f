"""Gives every setting its value. Each of these sources overrides those above it.

1. the option's default, or the caller's: `learn` has baselines'
2. the algorithm's defaults
3. the network and the task of the weights that a new run starts from
4. the run that is resumed
5. the user's layers in turn: a file and then the flags, or a sweep's settings and then a method's

Within a layer, a preset stands for its settings, and the layer's other settings override those.
A preset's setting that the algorithm does not support is left out.
Only the hardware overrules the result: training/launch.py resumes in float32 if it has to.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from train_procgen.errors import ArgumentError, UsageError
from train_procgen.settings import presets
from train_procgen.settings.identity import diff
from train_procgen.settings.network import MLP
from train_procgen.settings.options import Fields, Scope, convert, options_of
from train_procgen.settings.spec import LEARNER, TEST_WORKER, RunSpec
from train_procgen.settings.spelling import nearest
from train_procgen.settings.training import BUDGETS, DERIVED, FLAGS, TrainConfig
from train_procgen.settings.user_code import ALGORITHMS, CODE_FLAGS, UserCode, code_in

Layer = Mapping[str, Any]
Settings = dict[str, Any]
MOST_STEPS = 10**15  # a log's readers hold steps as floats, which are exact up to 9e15
PER_LAUNCH = ("num_envs", *BUDGETS)  # these change with the ranks, or when a run is extended
# The settings of each pair give one quantity in two ways, so either one overrides both.
_ALTERNATIVES = (BUDGETS, ("num_envs", "global_envs"))
_OF_ONE_RUN = ("log_dir", "resume", "preset", "origin")  # a repeat of a run does not copy these


class StoredRun(NamedTuple):
    spec: RunSpec
    first: RunSpec  # as it was first launched
    has_evaluated: bool = False  # whether it has a best checkpoint

    @property
    def fixed_scopes(self) -> list[Scope]:
        """The scopes of the settings that can no longer change."""
        is_validated = self.has_evaluated or self.spec.config.eval_interval
        return [Scope.EXPERIMENT, Scope.RUN, *([Scope.VALIDATION] if is_validated else [])]


def draw_seed() -> int:
    return secrets.randbits(31)


def resolve(
    layers: Sequence[Layer],
    ranks: int | Sequence[str],
    stored: StoredRun | None = None,
    *,
    defaults: Layer | None = None,
    weights: Layer | None = None,
    has_images: Callable[[RunSpec], bool] = lambda _: True,
) -> RunSpec:
    """Describe a new run, or the next launch of a `stored` one. Refuse what is not allowed.

    `ranks` is their number, or each one's role. `defaults` and `weights` are the settings of
    sources 1 and 3 above. `has_images` is asked about the observations if no source names a
    network. This imports the user's algorithm and add-ons, and the trunk if its depths are set. It
    reads the source of the user's code, and writes nothing.
    """
    given = combine(layers)
    code, chosen = UserCode(given), _checked(given)
    if chosen.get("precision") == "auto":  # so that a resumed run keeps its own
        del chosen["precision"]
    asked, inherited = _expanded(chosen), dict(weights or {})
    if asks_for_depths := asked.keys() & {"depths", "width"}:
        inherited = {name: v for name, v in inherited.items() if name not in ("depths", "width")}
    if stored:
        code.require_named_again("the run", stored.spec.settings, *CODE_FLAGS)
        inherited, asked = _as_layer(stored.spec), _without_repeats(asked, stored.first)
    algorithm = _over(inherited, asked).get("algorithm", TrainConfig.algorithm)
    useless = {*code.part("algorithm", algorithm).unsupported} - chosen.keys()
    asked = {name: value for name, value in asked.items() if name not in useless}
    own_defaults = _defaults_of(algorithm, code)
    settings = _over(_over(defaults or {}, own_defaults), _over(inherited, asked))
    settings["origin"] = {**(inherited.get("origin") or {}), **(asked.get("origin") or {})} or None

    interval = settings.get("test_worker_interval", 0)
    roles = _assign_roles(ranks, interval) if isinstance(ranks, int) else tuple(ranks)
    learners = roles.count(LEARNER)
    if stored:
        budget = max(_budget(asked, learners) or 0, stored.spec.global_timesteps)
        settings = _over(settings, {"global_timesteps": budget})
    if "global_envs" in settings:
        settings["num_envs"] = _divide_envs(settings["global_envs"], learners)
    addons = {name: code.part("addon", name) for name in settings.get("addon") or ()}
    optimizers = [code.part("optimizer", name) for name in code.names("optimizer")]
    fields = part_fields([code.part("algorithm", algorithm), *addons.values(), *optimizers])
    usual = {name: field.default for name, field in fields.items()} | own_defaults
    settings["part_options"] = _part_options(fields, usual, settings, asked, bool(stored))
    settings["evaluation_addons"] = [name for name, kind in addons.items() if kind.wraps_evaluation]
    settings["code"] = code.digests() or None
    spec = RunSpec(
        config=_complete(TrainConfig.pick(settings), settings, learners),
        roles=roles,
        defaults=usual,
        earlier_stages=stored.spec.earlier_stages if stored else (),
        chosen=frozenset(chosen),
        code=code,
    )
    if (preset := presets.experiment_in(spec.config.preset)) and not spec.config.is_procgen:
        raise UsageError(f"--preset {preset} is for Procgen's games, not {spec.config.env_name}")
    if "network" not in settings and not has_images(spec):
        spec = replace(spec, config=replace(spec.config, network=MLP))
    spec = replace(spec, config=_fitted_to_network(spec.config))
    if asks_for_depths:
        spec.config.require_depths_taken(code)
    if stored:
        _refuse_another_experiment(spec, stored)
        _refuse_unclear_or_smaller_budget(asked, stored, learners)
        if not spec.config.accept_code_change:
            code.require_unchanged("the run", stored.spec.settings)
    return spec


def combine(layers: Sequence[Layer]) -> Settings:
    """Merge the user's layers into one that means the same. A value of None counts as not given."""
    merged: Settings = {}
    for layer in layers:
        own = {n: v for n, v in layer.items() if v is not None or _can_be_off(n)}
        if "preset" in own:
            own["preset"] = convert(FLAGS["preset"], own["preset"])
            merged = _without(merged, presets.settings_of(own["preset"]))
            own["preset"] = convert(FLAGS["preset"], [merged.get("preset", ""), own["preset"]])
        merged = _over(merged, own)
    return merged


def part_fields(kinds: Sequence[type]) -> Fields:
    """The options of all these algorithms and add-ons, by name."""
    fields: Fields = {}
    for kind in kinds:
        for name, field in options_of(kind).items():
            if fields.setdefault(name, field) is not field:
                raise UsageError(f"the option {name} of {kind.__name__} is taken: rename it")
    return fields


def built_in_options() -> dict[str, Fields]:
    """The options of each built-in algorithm."""
    return {name: options_of(UserCode().part("algorithm", name)) for name in ALGORITHMS}


def repeating(spec: RunSpec, flags: Layer) -> Settings:
    """The layer that repeats a stored run as a new one, to go beneath `flags`."""
    UserCode(flags).require_named_again("that run", spec.settings, *CODE_FLAGS)
    is_code = {flag: bool(code_in(spec.settings.get(flag))) for flag in CODE_FLAGS}
    layer = {n: v for n, v in _as_layer(spec).items() if not (n in _OF_ONE_RUN or is_code.get(n))}
    if flags.get("algorithm", spec.config.algorithm) != spec.config.algorithm:
        # The other algorithm brings its own defaults, so keep only what the run had changed.
        usual = {name: field.default for name, field in FLAGS.items()} | dict(spec.defaults)
        layer = {name: value for name, value in layer.items() if value != usual.get(name)}
    return layer


def _can_be_off(name: str) -> bool:
    return name in FLAGS and FLAGS[name].metadata["can_be_off"]


def _checked(layer: Layer) -> Settings:
    return {name: convert(FLAGS[name], v) if name in FLAGS else v for name, v in layer.items()}


def _expanded(layer: Layer) -> Settings:
    return _over(presets.settings_of(layer.get("preset")), layer)


def _over(lower: Layer, upper: Layer) -> Settings:
    return _without(lower, upper) | dict(upper)


def _without(lower: Layer, upper: Layer) -> Settings:
    """The settings of `lower` that `upper` does not override."""
    paired = [name for pair in _ALTERNATIVES if upper.keys() & set(pair) for name in pair]
    return {name: value for name, value in lower.items() if name not in (*upper, *paired)}


def _as_layer(spec: RunSpec) -> Settings:
    """A stored run's settings, with its batch and budget in a form that suits any ranks."""
    totals = {"global_envs": spec.global_envs, "global_timesteps": spec.global_timesteps}
    per_launch = {"max_hours": None, "accept_code_change": False}
    return _over(spec.settings | per_launch, totals)


def _without_repeats(asked: Layer, first: RunSpec) -> Settings:
    """Leave out what a resume repeats from the run's first command line.

    That line must always resume the run, also on other ranks and after an extension.
    """
    repeats = {name: getattr(first.config, name) for name in PER_LAUNCH}
    return {name: v for name, v in asked.items() if name not in repeats or v != repeats[name]}


def _defaults_of(algorithm: str, code: UserCode) -> Settings:
    kind = code.part("algorithm", algorithm)
    if unknown := kind.defaults.keys() - {*FLAGS, *options_of(kind)}:
        raise UsageError(
            f"the defaults of --algorithm {algorithm} have no such flag: {min(unknown)}"
        )
    return _expanded(_checked(kind.defaults))


def _assign_roles(ranks: int, interval: int) -> tuple[str, ...]:
    if interval == 1:
        raise UsageError(
            "--test_worker_interval 1 makes every rank a test worker and leaves no learner: "
            "use 0 for none, or 2 or more"
        )
    return tuple(
        TEST_WORKER if interval and rank % interval == interval - 1 else LEARNER
        for rank in range(ranks)
    )


def _divide_envs(global_envs: int, learners: int) -> int:
    if global_envs % learners:
        fitting = [n for n in range(1, min(global_envs, 256) + 1) if global_envs % n == 0]
        raise UsageError(
            f"the experiment has {global_envs} environments, which {learners} learners do not "
            f"divide: use {', '.join(map(str, fitting))} learners"
        )
    return global_envs // learners


def _part_options(
    fields: Fields, usual: Layer, settings: Layer, asked: Layer, is_resumed: bool
) -> Any:
    """The values of the algorithm's and the add-ons' options, or None if they have none."""
    given = {n: v for n, v in asked.items() if n not in (*FLAGS, *DERIVED, "global_envs")}
    if unknown := given.keys() - fields.keys():
        name = min(unknown)
        for key, options in built_in_options().items():
            if name in options:
                raise UsageError(f"--{name} is an option of --algorithm {key}, which is not in use")
        raise ArgumentError(f"there is no option {name}{nearest(name, [*fields, *FLAGS])}")
    stored = settings.get("part_options") or {}
    before = {name: stored.get(name, usual[name]) for name in fields}
    values = {name: convert(fields[name], value) for name, value in (before | given).items()}
    if is_resumed:  # a class may have gained or lost options since, which changes nothing
        values = {**stored, **{name: v for name, v in values.items() if v != before[name]}}
    return values or None


def _budget(settings: Layer, learners: int) -> int | None:
    """The steps of all learners together, from whichever of the two settings is there."""
    each, total = (settings.get(name) for name in BUDGETS)
    for name, steps in zip(BUDGETS, (each, total), strict=True):
        if steps and steps > MOST_STEPS:
            raise UsageError(f"--{name} {steps} is not allowed: use at most 1e15")
    if each and total:
        raise UsageError(
            f"--timesteps_per_proc {each} and --global_timesteps {total} both set the budget: "
            "give one of them"
        )
    return min(each * learners, MOST_STEPS) if each else total


def _complete(config: TrainConfig, settings: Layer, learners: int) -> TrainConfig:
    """Fill in the seed and both budgets."""
    total = _budget(settings, learners) or config.timesteps_per_proc * learners
    if total < config.batch * learners:
        flag, sharers = (BUDGETS[1], learners) if config.global_timesteps else (BUDGETS[0], 1)
        raise UsageError(
            f"--{flag} {getattr(config, flag)} is less than one update: "
            f"use at least {config.batch * sharers}"
        )
    seed = draw_seed() if config.seed is None else config.seed
    return replace(config, seed=seed, timesteps_per_proc=total // learners, global_timesteps=total)


def _fitted_to_network(config: TrainConfig) -> TrainConfig:
    """Record the settings as they take effect. A built-in network has only one mode."""
    training_mode = config.training_mode or not code_in(config.network)
    precision = config.precision_for(config.network)
    return replace(config, precision=precision, training_mode=training_mode)


def _refuse_another_experiment(spec: RunSpec, stored: StoredRun) -> None:
    if changes := diff(spec, stored.spec, *stored.fixed_scopes):
        listed = ", ".join(f"--{name} {now} (the run has {then})" for name, now, then in changes)
        raise UsageError(
            f"--resume cannot alter the experiment: {listed}. To branch off, start a new run with "
            "--load_path"
        )


def _refuse_unclear_or_smaller_budget(asked: Layer, stored: StoredRun, learners: int) -> None:
    before, first, total = stored.spec, stored.first, _budget(asked, learners)
    if not total:
        return
    flag, updates = next(name for name in BUDGETS if name in asked), total // before.global_batch
    if flag == "timesteps_per_proc" and learners != first.learners and updates != before.updates:
        raise UsageError(
            f"--{flag} {asked[flag]} is ambiguous, as the run began with {first.learners} "
            f"learner(s) and now has {learners}: extend its {before.global_timesteps} steps with "
            "--global_timesteps"
        )
    if updates < before.updates:
        raise UsageError(
            f"--{flag} {asked[flag]} would cut the run from {before.updates} to {updates} "
            "updates: a budget can only grow"
        )
