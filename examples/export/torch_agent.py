"""A stored agent as a PyTorch module. This needs torch and safetensors, and not train-procgen.

agent = Agent.load("logs/zoo/maze")
logits, values = agent(frames)    # [batch, 64, 64, 3], from 0 to 255, as Procgen gives them
actions = torch.distributions.Categorical(logits=logits).sample()
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from torch.nn import functional


class Stage(nn.Module):
    """A convolution, a max-pool and two residual blocks."""

    def __init__(self, channels, depth):
        super().__init__()
        sizes = [channels, depth, depth, depth, depth]
        self.convolutions = nn.ModuleList(nn.Conv2d(size, depth, 3, padding=1) for size in sizes)

    def forward(self, x):
        first, *others = self.convolutions
        x = first(x)
        # TensorFlow pads an even side at its end only, where max_pool2d(padding=1) pads both ends.
        height, width = x.shape[2:]
        padded = functional.pad(x, (width % 2, 1, height % 2, 1), value=-torch.inf)
        x = functional.max_pool2d(padded, 3, 2)
        for inner, outer in zip(others[::2], others[1::2], strict=True):
            x = x + outer(inner(x.relu()).relu())
        return x


class Agent(nn.Module):
    """The IMPALA or Impoola network, with its policy and value heads."""

    def __init__(self, channels, depths, features, latent, actions, fold=1, averages=False):
        super().__init__()
        self.fold, self.averages = fold, averages
        self.stages = nn.Sequential(*map(Stage, [channels, *depths], depths))
        self.dense = nn.Linear(features, latent)
        self.policy, self.value = nn.Linear(latent, actions), nn.Linear(latent, 1)

    def features(self, frames):
        """The trunk's output, as [batch, latent]."""
        x, fold = torch.as_tensor(frames).to(self.dense.weight) / 255, self.fold
        # A square of pixels is folded as [row, column, colour]. pixel_unshuffle has colour first.
        x = x.unflatten(2, (-1, fold)).unflatten(1, (-1, fold)).permute(0, 2, 4, 5, 1, 3)
        x = self.stages(x.flatten(1, 3)).relu()
        x = x.mean((2, 3)) if self.averages else x.permute(0, 2, 3, 1).flatten(1)
        return self.dense(x).relu()

    def forward(self, frames):
        """Return the logits, as [batch, action], and the values, as [batch]."""
        features = self.features(frames)
        return self.policy(features), self.value(features)[:, 0]

    @classmethod
    def load(cls, path):
        """Load a checkpoint file, or the last checkpoint of a run folder."""
        saved = [p for p in Path(path).glob("checkpoints/*.safetensors") if p.stem.isdecimal()]
        with safe_open(max(saved, key=lambda p: int(p.stem), default=path), "pt") as file:
            network = json.loads(file.metadata()["train_procgen"])["network"]
            names = [name for name in file.keys() if name.startswith("weights/")]  # noqa: SIM118
            weights = {name.removeprefix("weights/"): file.get_tensor(name) for name in names}
        others = [name for name in ("lstm", "continuous", "value_support") if network.get(name)]
        others += ["a separate value network"] if network.get("value_network") == "separate" else []
        if network["trunk"] not in ("impala", "impoola") or others:
            raise ValueError(f"this module cannot load a {network['trunk']} network with {others}")

        last = 5 * len(network["depths"])
        agent = cls(
            weights["layer_0/kernel"].shape[2],
            network["depths"],
            *weights[f"layer_{last}/kernel"].shape,
            network["actions"],
            fold=network.get("space_to_depth", 1),
            averages=network["trunk"] == "impoola",
        )
        layers = [layer for layer in agent.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        pairs = [(f"layer_{n}/kernel", f"layer_{n}/bias") for n in range(last + 1)]
        for layer, (kernel, bias) in zip(
            layers, [*pairs, ("pi/w", "pi/b"), ("vf/w", "vf/b")], strict=True
        ):
            order = (3, 2, 0, 1) if isinstance(layer, nn.Conv2d) else (1, 0)
            layer.load_state_dict({"weight": weights[kernel].permute(order), "bias": weights[bias]})
        return agent
