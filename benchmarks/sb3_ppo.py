"""Stable-Baselines3's PPO with our network, batch and epochs. Prints a line after each update."""

# mypy: disable-error-code="misc"

import argparse
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from procgen import ProcgenGym3Env
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize
from torch import nn


class StarPilot(VecEnv):
    """All games in one native batch, which is Procgen's fastest form."""

    def __init__(self, count: int) -> None:
        self.games = ProcgenGym3Env(count, "starpilot", rand_seed=0)
        self.num_envs = count
        super().__init__(count, spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(15))

    def reset(self) -> Any:
        return self.games.observe()[1]["rgb"]

    def step_async(self, actions: Any) -> None:
        self.games.act(actions)

    def step_wait(self) -> Any:
        rewards, observation, ended = self.games.observe()
        return observation["rgb"], rewards, ended, [{} for _ in ended]

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = get_attr


class Residual(nn.Sequential):
    def __init__(self, depth: int) -> None:
        first, second = (nn.Conv2d(depth, depth, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Impala(BaseFeaturesExtractor):
    def __init__(self, space: spaces.Box, layout: torch.memory_format) -> None:
        super().__init__(space, 256)
        layers = []
        for before, depth in ((3, 16), (16, 32), (32, 32)):
            layers += [nn.Conv2d(before, depth, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [Residual(depth), Residual(depth)]
        self.layout = layout
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.ReLU(), nn.Linear(2048, 256), nn.ReLU()
        )

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames.contiguous(memory_format=self.layout))


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("--nsteps", "--nminibatches", "--threads"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--channels_last", action="store_true")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    layout = torch.channels_last if flags.channels_last else torch.contiguous_format
    batch = 64 * flags.nsteps
    model = PPO(
        "CnnPolicy",
        VecNormalize(VecMonitor(StarPilot(64)), norm_obs=False, gamma=0.99),
        n_steps=flags.nsteps,
        batch_size=batch // flags.nminibatches,
        n_epochs=3,
        learning_rate=5e-4,
        gamma=0.999,
        clip_range_vf=0.2,
        ent_coef=0.01,
        device="cpu",
        policy_kwargs={
            "features_extractor_class": Impala,
            "features_extractor_kwargs": {"layout": layout},
            "net_arch": [],
        },
    )
    assert sum(weight.numel() for weight in model.policy.parameters()) == 626_256
    while True:
        model.learn(batch, reset_num_timesteps=False)
        print(f"update  steps {model.num_timesteps}", flush=True)


if __name__ == "__main__":
    main()
