"""`Model` and `load_model`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from train_procgen.arrays import Array
from train_procgen.config.kinds import nearest
from train_procgen.config.training import ComputeConfig, ExperimentConfig, PPOConfig
from train_procgen.envs.games import action_count, frame_shape
from train_procgen.errors import UsageError
from train_procgen.jobs.saving import checkpoint_of
from train_procgen.networks.custom import NetworkFunction
from train_procgen.networks.spec import CUSTOM, IMPALA, NetworkSpec
from train_procgen.parallel.compute import choose_compute
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm, Ranks
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.losses import STAT_NAMES
from train_procgen.ppo2.trainer import to_targets
from train_procgen.runs.checkpoint import Checkpoint, write_checkpoint
from train_procgen.runs.finding import find_checkpoints
from train_procgen.terminal.screen import say

PathLike = str | os.PathLike[str]
_NETWORK_NAMES = (IMPALA, "impala_cnn")  # the second is baselines' name for it


class Model:
    """A policy, a value function and their optimiser, with the methods of baselines' ppo2 Model.

    `network` is "impala", or a function without arguments that returns a Keras layer from frames
    (floats from 0 to 255) to a latent. All ranks of `comm` (default: all ranks) must construct the
    model, and call `train` and `load`, together. A rank with `mpi_rank_weight=0` is a test worker.
    `nbatch_act`, `nbatch_train` and `nsteps` are accepted for ported scripts: any size works.
    """

    loss_names = STAT_NAMES
    initial_state = None

    def __init__(
        self,
        *,
        network: str | NetworkFunction,
        ob_space: Any,
        ac_space: Any,
        ent_coef: float = PPOConfig.ent_coef,
        vf_coef: float = PPOConfig.vf_coef,
        max_grad_norm: float | None = PPOConfig.max_grad_norm,
        mpi_rank_weight: float = 1,
        comm: Comm | None = None,
        microbatch_size: int | None = None,
        nbatch_act: int | None = None,
        nbatch_train: int | None = None,
        nsteps: int | None = None,
        clip_vf: bool = True,
        dropout: float = 0.0,
        dropout_masks: str = "rollout",
        seed: int | None = None,
        precision: str = "auto",
        device: str = "auto",
        xla: bool = False,
    ) -> None:
        self._settings: dict[str, Any] = {
            "ent_coef": ent_coef,
            "vf_coef": vf_coef,
            "max_grad_norm": max_grad_norm,
            "clip_vf": clip_vf,
            "dropout": dropout,
            "dropout_masks": dropout_masks,
        }
        config = PPOConfig(**self._settings)
        self._settings = {name: getattr(config, name) for name in self._settings}
        hardware = ComputeConfig(
            precision=precision, device=device, microbatch_size=microbatch_size, xla=xla
        )
        spec, make_trunk = describe_network(network, ob_space, ac_space)
        seed = ExperimentConfig(seed=seed).seed
        team = Team(join_job(comm), mpi_rank_weight)
        self._agent = Agent(spec, config, choose_compute(hardware, team), team, seed, make_trunk)

    @property
    def dropout(self) -> float:
        """The share of activations that `training=True` drops on this rank."""
        return self._agent.dropout

    def step(
        self,
        obs: ArrayLike,
        S: Any = None,  # noqa: N803
        M: Any = None,  # noqa: N803
        *,
        training: bool = False,
    ) -> tuple[Array, Array, None, Array]:
        """Sample actions: `actions, values, states, neglogpacs`.

        With `training`, dropout is on, and `train` gives each sample the same mask again.
        """
        actions, values, neglogps = self._agent.act(self._frames(obs), training=training)
        return actions, values, None, neglogps

    def value(
        self,
        obs: ArrayLike,
        S: Any = None,  # noqa: N803
        M: Any = None,  # noqa: N803
        *,
        training: bool = False,
    ) -> Array:
        return self._agent.value(self._frames(obs), training=training)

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
        """One step on one minibatch. Returns this rank's figures, in the order of `loss_names`."""
        agent, frames = self._agent, self._frames(obs)
        rates = PPOConfig(lr=lr, cliprange=cliprange)
        given = {"returns": returns, "actions": actions, "values": values, "neglogpacs": neglogpacs}
        for name, column in given.items():
            if np.shape(column) != (len(frames),):
                raise UsageError(f"{name} has shape {np.shape(column)}, for {len(frames)} frames")
        if not np.isin(actions, range(agent.policy.spec.actions)).all():
            raise UsageError(f"actions must be from 0 to {agent.policy.spec.actions - 1}")
        samples = to_targets(*map(np.asarray, given.values()))
        stats = agent.learn(frames, samples, [np.arange(len(frames))], rates.lr, rates.cliprange)
        if agent.team.has_test_workers:
            agent.share_weights()
        return [float(value) for value in stats]

    def get_weights(self) -> dict[str, Array]:
        """A copy of the weights, by name."""
        return self._agent.policy.get_weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace this rank's weights with some like `get_weights` gives. Adam's state stays."""
        arrays = {name: np.asarray(weight, np.float32) for name, weight in weights.items()}
        try:
            self._agent.policy.set_weights(arrays)
        except UsageError as error:
            raise UsageError(f"the mapping does not fit this model: {error}") from None

    def save(self, save_path: PathLike) -> None:
        """Write weights and optimiser to one file, which `load_model` opens."""
        Path(save_path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(save_path), checkpoint_of(self._agent, self._settings))

    def load(self, load_path: PathLike) -> None:
        """Take the weights, and the optimiser if it is there, of a run folder or a checkpoint."""
        restore(self._agent, read_on_root(self._agent.team.world, load_path), load_path)

    def _frames(self, obs: ArrayLike) -> Array:
        frames, shape = np.asarray(obs), self._agent.policy.spec.frame_shape
        if frames.shape[1:] != shape or not len(frames):
            raise UsageError(f"obs must be a batch of {shape} frames, not of shape {frames.shape}")
        pixels = frames.astype(np.uint8, copy=False)
        if pixels is not frames and not np.array_equal(pixels, frames):
            raise UsageError("obs must hold whole numbers from 0 to 255: the model scales them")
        return pixels


def load_model(
    path: PathLike,
    *,
    precision: str = "auto",
    comm: Comm | None = None,
    network: NetworkFunction | None = None,
    device: str = "auto",
    microbatch_size: int | None = None,
    seed: int | None = None,
) -> Model:
    """Open a run folder's latest checkpoint, a checkpoint file, or one of baselines'.

    With `comm`, its ranks call this together and `train` averages over them; without, the model is
    this rank's alone. A checkpoint of your own network needs its function again, as `network`.
    """
    hardware = ComputeConfig(precision=precision, device=device, microbatch_size=microbatch_size)
    seed = ExperimentConfig(seed=seed).seed
    team = Team(Ranks.alone() if comm is None else join_job(comm))
    checkpoint = read_on_root(team.world, path)
    if checkpoint.network.trunk == CUSTOM and not callable(network):
        raise UsageError(f"{path} holds a custom network: pass its function again, as network=")
    if checkpoint.network.trunk != CUSTOM and callable(network):
        raise UsageError(f"{path} holds the IMPALA network: leave network= out")
    config, compute = PPOConfig.pick(checkpoint.settings), choose_compute(hardware, team)
    make_trunk = network if callable(network) else None
    agent = Agent(checkpoint.network, config, compute, team, seed, make_trunk)
    restore(agent, checkpoint, path)
    return model_around(agent, checkpoint.settings)


def model_around(agent: Agent, settings: dict[str, Any]) -> Model:
    model = Model.__new__(Model)
    model._agent, model._settings = agent, settings
    return model


def describe_network(
    network: str | NetworkFunction, ob_space: Any, ac_space: Any
) -> tuple[NetworkSpec, NetworkFunction | None]:
    if not callable(network) and network not in _NETWORK_NAMES:
        raise UsageError(
            f"network {network!r} is not allowed: use {IMPALA!r}, or a function that returns a "
            f"Keras layer{nearest(str(network), _NETWORK_NAMES)}"
        )
    trunk = CUSTOM if callable(network) else IMPALA
    spec = NetworkSpec(trunk, frame_shape(ob_space), action_count(ac_space))
    return spec, network if callable(network) else None


def read_on_root(world: Ranks, path: PathLike) -> Checkpoint:
    return world.from_root(
        lambda: replace(next(find_checkpoints(Path(path), "latest", say))[1], progress=None)
    )


def restore(agent: Agent, checkpoint: Checkpoint, path: PathLike) -> None:
    try:
        agent.restore(checkpoint.weights, checkpoint.optimizer)
    except UsageError as error:
        raise UsageError(f"{path} does not fit this model: {error}") from None
