"""`load_model`."""

from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.training import ComputeConfig, ExperimentConfig
from train_procgen.errors import UsageError
from train_procgen.jobs.saving import restore
from train_procgen.library.arguments import (
    Network,
    Regularizers,
    read_network,
    read_regularizers,
)
from train_procgen.library.model import Model, PathLike, model_around, read_on_root
from train_procgen.networks.spec import CUSTOM
from train_procgen.parallel.compute import choose_compute
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm, Ranks
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent


def load_model(
    path: PathLike,
    *,
    precision: str = "auto",
    comm: Comm | None = None,
    network: Network | None = None,
    device: str = "auto",
    microbatch_size: int | None = None,
    seed: int | None = None,
    regularizer: Regularizers = None,
) -> Model:
    """Open a run folder's latest checkpoint, a checkpoint file, or one of baselines'.

    With `comm`, its ranks call this together and `train` averages over them; without, the model is
    this rank's alone. A checkpoint of your own network needs its function again, as `network`.
    Your own `regularizer` is needed only to train on.
    """
    hardware = ComputeConfig(precision=precision, device=device, microbatch_size=microbatch_size)
    seed = ExperimentConfig(seed=seed).seed
    team = Team(Ranks.alone() if comm is None else join_job(comm))
    checkpoint = read_on_root(team.world, path)
    spec, make_trunk = checkpoint.network, read_network(network)[1] if network else None
    if spec.trunk == CUSTOM and not make_trunk:
        raise UsageError(f"{path} holds a custom network: pass its function again, as network=")
    if spec.trunk != CUSTOM and make_trunk:
        raise UsageError(f"{path} holds the {spec.trunk.upper()} network: leave network= out")
    config, own_terms = PPOConfig.pick(checkpoint.settings), read_regularizers(regularizer)[1]
    for name in own_terms.keys() - config.regularizers.keys():
        raise UsageError(
            f"{path} was trained with {config.regularizer or 'no regularizer'}, not {name}"
        )
    compute = choose_compute(hardware, team, images=spec.spaces.shows_images)
    agent = Agent(spec, config, compute, team, seed, make_trunk, own_terms)
    restore(agent, checkpoint, path)
    return model_around(agent, checkpoint.settings)
