"""`Model`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from train_procgen.arrays import Array
from train_procgen.config.algorithm import STAT_NAMES, PPOConfig
from train_procgen.config.network import DEPTHS, NetworkConfig
from train_procgen.config.training import ComputeConfig, ExperimentConfig
from train_procgen.errors import UsageError
from train_procgen.jobs.choosing import new_network, require_croppable
from train_procgen.jobs.saving import checkpoint_of, restore
from train_procgen.library.arguments import (
    Network,
    Regularizers,
    read_network,
    read_regularizers,
    spaces_for,
)
from train_procgen.parallel.compute import choose_compute
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm, Ranks
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.losses import Targets
from train_procgen.ppo2.player import forgetting
from train_procgen.runs.checkpoint import Checkpoint, write_checkpoint
from train_procgen.runs.finding import find_checkpoints
from train_procgen.terminal.screen import say

PathLike = str | os.PathLike[str]


class Model:
    """A policy, a value function and their optimiser, with the methods of baselines' ppo2 Model.

    `network` is a name, or a function without arguments that returns a Keras layer from frames
    (floats from 0 to 255) to a latent. All ranks of `comm` (default: all ranks) must construct the
    model, and call `train` and `load`, together. A rank with `mpi_rank_weight=0` is a test worker.
    `nbatch_act`, `nbatch_train` and `nsteps` are accepted for ported scripts: any size works.
    """

    loss_names = STAT_NAMES
    initial_state: Array | None = None  # with an LSTM and `nbatch_act`, zeros; None means the same

    def __init__(
        self,
        *,
        network: Network,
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
        depths: Sequence[int] = DEPTHS,
        width: int = 1,
        lstm: int = 0,
        frame_stack: int = 1,
        optimizer: str = "adam",
        policy_loss: str = "clipped",
        standardize_advantages: bool = True,
        regularizer: Regularizers = None,
        regularizer_coef: float | Sequence[float] | None = None,
    ) -> None:
        (name, make_trunk), (terms, own_terms) = (
            read_network(network),
            read_regularizers(regularizer),
        )
        self._settings: dict[str, Any] = {
            "ent_coef": ent_coef,
            "vf_coef": vf_coef,
            "max_grad_norm": max_grad_norm,
            "clip_vf": clip_vf,
            "dropout": dropout,
            "dropout_masks": dropout_masks,
            "optimizer": optimizer,
            "policy_loss": policy_loss,
            "standardize_advantages": standardize_advantages,
            "regularizer": terms,
            "regularizer_coef": regularizer_coef,
        }
        config = PPOConfig(**self._settings)
        self._settings = {key: getattr(config, key) for key in self._settings}
        shape = NetworkConfig(
            network=name, depths=tuple(depths), width=width, lstm=lstm, frame_stack=frame_stack
        )
        hardware = ComputeConfig(
            precision=precision, device=device, microbatch_size=microbatch_size, xla=xla
        )
        spec = new_network(shape, spaces_for(name, ob_space, ac_space))
        require_croppable(config, spec)
        seed = ExperimentConfig(seed=seed).seed
        team = Team(join_job(comm), mpi_rank_weight)
        compute = choose_compute(hardware, team, images=spec.spaces.shows_images)
        self._agent = Agent(spec, config, compute, team, seed, make_trunk, own_terms)
        self.initial_state = self._agent.first_states(nbatch_act) if nbatch_act else None

    @property
    def frame_stack(self) -> int:
        """How many frames each observation must hold on its last axis. `Runner` stacks them."""
        return self._agent.policy.spec.frame_stack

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
    ) -> tuple[Array, Array, Array | None, Array]:
        """Sample actions: `actions, values, states, neglogpacs`.

        With `training`, dropout is on, and `train` gives each sample the same mask again.
        """
        frames = self._frames(obs)
        return self._agent.act(frames, self._states(len(frames), S, M), training=training)

    def value(
        self,
        obs: ArrayLike,
        S: Any = None,  # noqa: N803
        M: Any = None,  # noqa: N803
        *,
        training: bool = False,
    ) -> Array:
        frames = self._frames(obs)
        return self._agent.value(frames, self._states(len(frames), S, M), training=training)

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
        """One step on one minibatch. Returns this rank's figures, in the order of `loss_names`.

        With an LSTM, the samples are whole sequences, one for each row of `states`.
        """
        agent, frames, spec = self._agent, self._frames(obs), self._agent.policy.spec
        rates = PPOConfig(lr=lr, cliprange=cliprange)
        given = {"returns": returns, "actions": actions, "values": values, "neglogpacs": neglogpacs}
        if spec.lstm:
            if np.ndim(states) != 2 or not len(states) or len(frames) % len(states):
                raise UsageError("with an LSTM, states must have a row for each whole sequence")
            given["masks"] = np.asarray(masks)
        for name, column in given.items():
            inner = (spec.actions,) if name == "actions" and spec.continuous else ()
            if np.shape(column) != (len(frames), *inner):
                raise UsageError(f"{name} has shape {np.shape(column)}, for {len(frames)} frames")
        if not spec.continuous and not np.isin(actions, range(spec.actions)).all():
            raise UsageError(f"actions must be from 0 to {spec.actions - 1}")
        first = self._states(len(states), states, None) if spec.lstm else None
        columns = {name: np.asarray(column) for name, column in given.items()}
        samples = Targets.of(neglogps=columns.pop("neglogpacs"), states=first, **columns)
        stats, _ = agent.learn(frames, samples, [np.arange(len(frames))], rates.lr, rates.cliprange)
        if agent.team.has_test_workers:
            agent.share_weights()
        return [stats[name] for name in STAT_NAMES]

    def get_weights(self) -> dict[str, Array]:
        """A copy of the weights, by name."""
        return self._agent.policy.get_weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace this rank's weights with some like `get_weights` gives. The optimiser stays."""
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
        frames, spec = np.asarray(obs), self._agent.policy.spec
        if frames.shape[1:] != spec.input_shape or not len(frames):
            raise UsageError(
                f"obs must be a batch of {spec.input_shape} frames, not of shape {frames.shape}"
            )
        typed = frames.astype(spec.dtype, copy=False)
        if spec.dtype == "uint8" and typed is not frames and not np.array_equal(typed, frames):
            raise UsageError("obs must hold whole numbers from 0 to 255: the model scales them")
        return self._agent.policy.scale(typed)

    def _states(self, count: int, states: Any, masks: Any) -> Array | None:
        zeros = self._agent.first_states(count)
        if zeros is None or states is None:
            return zeros
        masks = np.zeros(count) if masks is None else masks
        if np.shape(states) != zeros.shape or np.shape(masks) != (count,):
            raise UsageError(
                f"states must have shape {zeros.shape} and masks {(count,)}, not "
                f"{np.shape(states)} and {np.shape(masks)}"
            )
        return forgetting(np.asarray(states, np.float32), masks)


def model_around(agent: Agent, settings: dict[str, Any]) -> Model:
    model = Model.__new__(Model)
    model._agent, model._settings = agent, settings
    return model


def read_on_root(world: Ranks, path: PathLike) -> Checkpoint:
    return world.from_root(
        lambda: replace(next(find_checkpoints(Path(path), "latest", say))[1], progress=None)
    )
