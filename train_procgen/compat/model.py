"""`Model` and `load_model`."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from train_procgen.arrays import Array, Batch
from train_procgen.cli.arguments import PathLike, public, require_path
from train_procgen.compat.dropout_masks import MaskMemory
from train_procgen.compat.export import export_saved_model
from train_procgen.core.actor_memory import forget
from train_procgen.core.learner import Learner
from train_procgen.core.runner import Sampler
from train_procgen.core.worker import Worker, make_worker
from train_procgen.envs.factory import adapt_spaces
from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.methods.parts import make_method
from train_procgen.methods.ppo2 import PPO2
from train_procgen.networks.keras_module import TrunkFunction
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.runtime.failure import join_job
from train_procgen.runtime.ranks import Comm, Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.kinds import require_utf8
from train_procgen.settings.level_history import History, extended
from train_procgen.settings.network import CONVOLUTIONAL, NetworkConfig
from train_procgen.settings.resolve import resolve
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.training import STAT_NAMES, ComputeConfig, LossConfig, UpdateConfig
from train_procgen.settings.user_code import UserCode, code_in
from train_procgen.storage.checkpoint import Checkpoint, write_checkpoint
from train_procgen.storage.code_copies import vouched_settings
from train_procgen.storage.lookup import Found, find_checkpoints, open_checkpoint
from train_procgen.storage.outputs import belongs_to_a_run
from train_procgen.storage.weights import (
    ASSUMED_NETWORK,
    checkpoint_of,
    is_network_assumed,
    restore,
    with_trunk,
)
from train_procgen.training.launch import Run
from train_procgen.training.start import settings_of_weights

log = logging.getLogger(__name__)
_LOAD_OPTIONS = [*ComputeConfig.names(), "seed", "network", "regularizer", "optimizer"]
_OPTIONS = [*LossConfig.names(), *NetworkConfig.names(), *_LOAD_OPTIONS]
_LOAD_OPTIONS.append("accept_code_change")
_OPTIONS.remove("normalize_obs")  # only a run updates those statistics
_OF_THE_WEIGHTS = (*EnvConfig.names(), "algorithm", "addon", "part_options", "evaluation_addons")
_OF_THE_WEIGHTS += ("network", "code")


class ForwardOutputs(NamedTuple):
    logits: Any
    values: Any
    features: Any


class Model:
    """A policy, a value function and their optimizer, with the methods of baselines' ppo2 Model.

    `network` is a name, or a function without arguments that returns a Keras layer from frames
    (floats from 0 to 255) to a latent. The options mean what the train command's flags do.
    All ranks of `comm` (default: all ranks) must construct the model, and call `train` and `load`,
    together. A rank with `mpi_rank_weight=0` is a test worker. `nbatch_act`, `nbatch_train` and
    `nsteps` are accepted for ported scripts: any batch size works.
    """

    loss_names = STAT_NAMES
    _has_warned = False  # of frames that seem to be scaled already
    initial_state: Array | None = None  # with an LSTM and `nbatch_act`, zeros; None means the same

    @public(_OPTIONS)
    def __init__(
        self,
        *,
        network: str | TrunkFunction,
        ob_space: Any,
        ac_space: Any,
        mpi_rank_weight: float = 1,
        comm: Comm | None = None,
        nbatch_act: int | None = None,
        nbatch_train: int | None = None,
        nsteps: int | None = None,
        **options: Any,
    ) -> None:
        group = WorkerGroup(join_job(comm), mpi_rank_weight)
        spec = resolve([options | {"network": network}], group.roles)
        spaces = adapt_spaces(ob_space, ac_space)
        if spec.config.network in CONVOLUTIONAL and len(spaces.obs_shape) == 3:
            spaces = spaces._replace(dtype="uint8")  # whatever type the space declares
        worker = make_worker(
            spec.config, NetworkSpec.of(spec.config, spaces), group, spec.code.trunk
        )
        self._adopt(worker, Agent(worker, make_method(spec, spaces)), spec.code, _loss_of(spec), [])
        self.initial_state = worker.network.initial_states(nbatch_act) if nbatch_act else None

    def _adopt(
        self,
        worker: Worker,
        agent: Agent | None,
        code: UserCode,
        settings: dict[str, Any],
        trained_on: History,
    ) -> "Model":
        """Without an `agent`, the model only acts. It saves `settings` and `trained_on`."""
        self._worker, self._agent, self._code = worker, agent, code
        self._settings, self._trained_on, self._masks = settings, trained_on, MaskMemory()
        return self

    @property
    def frame_stack(self) -> int:
        """How many frames each observation must hold on its last axis. `Runner` stacks them."""
        return self._worker.network.spec.frame_stack

    @property
    def dropout(self) -> float:
        """The share of activations that `training=True` drops on this rank."""
        return self._worker.dropout

    def step(
        self,
        obs: ArrayLike,
        S: Any = None,  # noqa: N803
        M: Any = None,  # noqa: N803
        *,
        training: bool = False,
        deterministic: bool = False,
    ) -> tuple[Array, Array, Array | None, Array]:
        """Sample actions, and return `actions, values, states, neglogpacs`.

        With `training`, dropout is on, and `train` gives each sample the same mask again.
        With `deterministic`, or if the agent is greedy, the actions are the most likely ones.
        """
        is_greedy = deterministic or self._worker.network.spec.greedy
        sampler = replace(self._sampler(training), deterministic=is_greedy)
        step, states = sampler.step(*self._inputs(obs, S, M))
        if "dropout_keys" in step:
            self._masks.remember(step)
        return step["actions"], step["values"], states, step["neglogps"]

    def value(
        self,
        obs: ArrayLike,
        S: Any = None,  # noqa: N803
        M: Any = None,  # noqa: N803
        *,
        training: bool = False,
    ) -> Array:
        values: Array = self._sampler(training).estimates(*self._inputs(obs, S, M))["values"]
        return values

    def forward(self, obs: Any, S: Any = None, M: Any = None) -> ForwardOutputs:  # noqa: N803
        """Return the `logits`, `values` and trunk's `features` as tensors, with dropout off.

        `obs` may be a float tensor, with frames from 0 to 255. Under a `tf.GradientTape` that
        watches it, the outputs can be differentiated with respect to it.
        """
        network, obs = self._worker.network, tf.cast(_frames_of(obs), tf.float32)
        is_measurable = network.spec.spaces.has_images and tf.executing_eagerly()
        if is_measurable and not self._has_warned and 0 < float(tf.reduce_max(obs)) <= 1:
            self._has_warned = True
            log.warning("forward takes frames from 0 to 255, and these have no value above 1")
        if network.spec.is_transposed_input(obs.shape[1:]):
            obs = tf.transpose(obs, [0, 2, 3, 1])
        if obs.shape[1:] != network.obs_shape:
            raise UsageError(
                f"obs must be a batch of {network.obs_shape} arrays, not of shape {obs.shape}"
            )
        batch = {"obs": network.normalizer.on_tensor(obs)}
        if network.spec.lstm:
            masks = np.zeros(len(obs)) if M is None else M
            batch["states"] = forget(self._checked_states(len(obs), S, masks), masks)
        outputs = network(batch, portable=True)
        return ForwardOutputs(outputs.logits, outputs.values, outputs.latent)

    @public()
    def export(self, path: PathLike) -> None:
        """Write a TensorFlow SavedModel of the policy, which runs without this package."""
        require_path("path", path)
        export_saved_model(self._worker.network, self._code, Path(os.path.expanduser(path)))

    @public()
    def train(
        self,
        lr: float,
        cliprange: float,
        obs: ArrayLike,
        returns: ArrayLike,
        masks: ArrayLike | None,
        actions: ArrayLike,
        values: ArrayLike,
        neglogpacs: ArrayLike,
        states: Any = None,
    ) -> list[float]:
        """Take one step on one minibatch, and return this rank's values of `loss_names`.

        With an LSTM, the samples are whole sequences, one for each row of `states`.
        """
        worker, rates = self._worker, UpdateConfig(lr=lr, cliprange=cliprange)
        ppo = self._agent and self._agent.algorithm
        if type(ppo) is not PPO2 or worker.config.addon:
            raise UsageError(
                "train takes a step of plain PPO2, and this model has another algorithm, add-ons, "
                "or an optimizer that was not passed to load_model. To continue training, pass "
                "the model's path as load_path to run_experiment or learn"
            )
        columns = {"returns": returns, "actions": actions, "values": values}
        minibatch = self._minibatch(obs, columns | {"neglogpacs": neglogpacs}, masks, states)
        self._forget_levels()
        if not worker.group.is_learner:
            metrics = ppo.test_metrics(minibatch)
        else:
            if worker.dropout and worker.config.dropout_masks == "rollout":
                minibatch["dropout_keys"] = self._masks.recall(minibatch)
            minibatch |= {"cliprange": rates.cliprange, "ent_coef": worker.config.ent_coef}
            metrics = ppo.learner.step(minibatch, lr=rates.lr)
        if worker.group.has_test_workers:
            worker.share_weights()
        return [metrics[f"loss/{name}"] for name in STAT_NAMES]

    def get_weights(self) -> dict[str, Array]:
        """Return a copy of the weights, by name."""
        return self._worker.network.get_weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace this rank's weights, given as `get_weights` returns them. The optimizer stays."""
        arrays = {name: np.asarray(weight, np.float32) for name, weight in weights.items()}
        try:
            self._worker.network.set_weights(arrays)
        except UsageError as error:
            raise UsageError(f"the mapping does not fit this model: {error}") from None
        self._forget_levels()

    def save(self, save_path: PathLike) -> None:
        """Write the weights and the optimizer's state to one file, which `load_model` opens."""
        require_path("save_path", save_path)
        path = Path(os.path.expanduser(save_path))
        require_utf8(path)
        if os.path.exists(path) and _was_written_by_a_run(path):
            raise UsageError(f"save_path {path} belongs to a run: choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, self._checkpoint())

    @public()
    def load(self, load_path: PathLike) -> None:
        """Take the weights, and the optimizer's state if stored, from a run or a checkpoint."""
        self._restore(_read_on_root(self._worker.group.world, "load_path", load_path)[1], load_path)

    @property
    def _learners(self) -> Mapping[str, Learner]:
        return self._agent.learners if self._agent and self._worker.group.is_learner else {}

    def _restore(self, checkpoint: Checkpoint, path: object) -> None:
        """The model keeps its own loss, and takes the game and the method of the weights."""
        restore(network := self._worker.network, self._learners, checkpoint, path)
        network.spec = replace(network.spec, greedy=checkpoint.network.greedy)
        inherited = {n: value for n, value in checkpoint.settings.items() if n in _OF_THE_WEIGHTS}
        self._settings = LossConfig.pick(vars(self._worker.config)).as_dict() | inherited
        self._trained_on = checkpoint.trained_on

    def _checkpoint(self) -> Checkpoint:
        return checkpoint_of(self._worker.network, self._learners, self._settings, self._trained_on)

    def _forget_levels(self) -> None:
        """The caller has changed the weights, with data from a game that we cannot know."""
        self._trained_on = extended(self._trained_on, [{}])
        self._settings = {k: v for k, v in self._settings.items() if k not in EnvConfig.names()}

    def _sampler(self, training: bool) -> Sampler:
        worker = self._worker
        dropout, keeps_masks = worker.dropout * training, worker.config.dropout_masks == "rollout"
        return Sampler(worker.policy, worker.rng, dropout, keeps_masks, pad=True)

    def _inputs(self, obs: ArrayLike, states: Any, masks: Any) -> tuple[Array, Any, Array]:
        checked = self._checked_obs(obs)
        masks = np.zeros(len(checked)) if masks is None else masks
        return checked, self._checked_states(len(checked), states, masks), masks

    def _minibatch(self, obs: ArrayLike, columns: Batch, masks: Any, states: Any) -> Batch:
        network, spec = self._worker.network, self._worker.network.spec
        batch = {"obs": network.normalizer(self._checked_obs(obs))}
        count = len(batch["obs"])
        if spec.lstm:
            if np.ndim(states) != 2 or not len(states) or count % len(states):
                raise UsageError("with an LSTM, states must have a row for each whole sequence")
            batch["states"] = self._checked_states(len(states), states, np.zeros(len(states)))
            columns["masks"] = masks
        for name, column in columns.items():
            inner = (spec.actions,) if name == "actions" and spec.continuous else ()
            if np.shape(column) != (count, *inner):
                raise UsageError(f"{name} has shape {np.shape(column)}, for {count} observations")
            batch["neglogps" if name == "neglogpacs" else name] = np.asarray(column, np.float32)
        if not spec.continuous:
            if not np.isin(batch["actions"], range(spec.actions)).all():
                raise UsageError(f"actions must be from 0 to {spec.actions - 1}")
            batch["actions"] = batch["actions"].astype(np.int32)
        return batch | {"advantages": batch["returns"] - batch["values"]}

    def _checked_obs(self, obs: ArrayLike) -> Array:
        given, spec = np.asarray(_frames_of(obs)), self._worker.network.spec
        if spec.is_transposed_input(given.shape[1:]):
            given = np.moveaxis(given, 1, -1)
        if given.shape[1:] != spec.input_shape or not len(given):
            raise UsageError(
                f"obs must be a batch of {spec.input_shape} arrays, not of shape {given.shape}"
            )
        if given.dtype.kind == "f" and np.isnan(given).any():
            raise UsageError("obs holds NaN")
        typed = given.astype(spec.dtype, copy=False)
        if spec.dtype == "uint8" and typed is not given and not np.array_equal(typed, given):
            raise UsageError("obs must hold whole numbers from 0 to 255: the model scales them")
        return typed

    def _checked_states(self, count: int, states: Any, masks: Any) -> Any:
        zeros = self._worker.network.initial_states(count)
        if zeros is None or states is None:
            return zeros
        if np.shape(states) != zeros.shape or np.shape(masks) != (count,):
            raise UsageError(
                f"states must have shape {zeros.shape} and masks {(count,)}, not "
                f"{np.shape(states)} and {np.shape(masks)}"
            )
        if not (np.isfinite(states).all() and np.isfinite(masks).all()):
            raise UsageError("states and masks must be finite")
        return np.asarray(states, np.float32)


@public(_LOAD_OPTIONS, {"network": None, "optimizer": None})
def load_model(path: PathLike, *, comm: Comm | None = None, **options: Any) -> Model:
    """Open a run folder's latest checkpoint, a checkpoint file, or one of baselines'.

    With `comm`, its ranks call this together and `train` averages over them. Without, the model is
    this rank's alone. A checkpoint of your own network needs its function again, as `network`.
    Your own `regularizer` and `optimizer` are needed only to continue training.
    """
    group = WorkerGroup(Ranks.alone() if comm is None else join_job(comm))
    code = UserCode(options)
    found, checkpoint = _read_on_root(group.world, "path", path)
    checkpoint = with_trunk(path, checkpoint, code)
    network, loss = checkpoint.network, LossConfig.pick(checkpoint.settings)
    if not options.get("accept_code_change"):
        code.require_unchanged(
            path, group.world.from_root(lambda: vouched_settings(found, checkpoint, code))
        )
    if is_network_assumed(checkpoint):
        log.warning(ASSUMED_NETWORK)
    if network.trunk != CUSTOM and code.names("network"):
        raise UsageError(f"{path} holds the {network.trunk.upper()} network: leave network= out")
    if others := set(code.names("regularizer")) - loss.regularizers.keys():
        raise UsageError(
            f"{path} was trained with {loss.regularizer or 'no regularizer'}, not {min(others)}"
        )
    # The stored names of regularizers are settings here, and never code to import.
    own, stored = {n: v for n, v in options.items() if n != "regularizer"}, checkpoint.settings
    inherited = settings_of_weights(checkpoint) | loss.as_dict()
    spec = resolve(
        [own], group.roles, weights=inherited | {"part_options": stored.get("part_options")}
    )
    worker, agent = make_worker(spec.config, network, group, code.trunk), None
    has_optimizer = code_in(spec.config.optimizer) == code.names("optimizer")
    if stored.get("algorithm", "ppo2") == "ppo2" and not stored.get("addon") and has_optimizer:
        agent = Agent(worker, make_method(replace(spec, code=code), network.spaces))
    model = Model.__new__(Model)._adopt(worker, agent, code, {}, [])
    model._restore(checkpoint, path)
    model._settings = stored
    return model


def model_of(run: Run, *, has_trained: bool = True) -> Model:
    """The model of a run. If that has not trained, the model records only what it loaded."""
    start, agent = run.start, run.agent
    settings = start.spec.settings if has_trained else _loss_of(start.spec)
    model = Model.__new__(Model)._adopt(
        agent.worker, agent, start.spec.code, settings, run.trained_on
    )
    if start.checkpoint and not has_trained:
        model._restore(start.checkpoint, start.path)
    return model


def _frames_of(obs: Any) -> Any:
    if isinstance(obs, Mapping):
        raise UsageError("obs must be an array, and not a dict: of Procgen's, pass obs['rgb']")
    return obs


def _loss_of(spec: RunSpec) -> dict[str, Any]:
    """What a model records until it loads weights: its loss, and the code of its network."""
    code = {name: spec.settings[name] for name in ("network", "code")}
    return LossConfig.pick(spec.settings).as_dict() | code


def _was_written_by_a_run(path: Path) -> bool:
    """A loop of the user's own may save over its earlier files, also in a checkpoints/ folder."""
    try:
        checkpoint = open_checkpoint(path)
    except UsageError:
        return belongs_to_a_run(path)
    return checkpoint.update is not None and not checkpoint.from_baselines


def _read_on_root(world: Ranks, argument: str, path: PathLike) -> Found:
    require_path(argument, path)

    def read() -> Found:
        file, checkpoint = next(find_checkpoints(Path(path), "latest"))
        return file, checkpoint.without_ranks()

    return world.from_root(read)
