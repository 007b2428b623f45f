"""Tells a typing error from another word, and suggests the name that was meant."""

import re
from collections.abc import Iterable

# What CleanRL, Stable-Baselines3 and the authors of PLR, DrAC and IDAAC call our options.
_OTHERS_NAMES = {
    "cliprange": ("clip_coef", "clip_param"),
    "clip_vf": ("clip_vloss", "clip_range_vf"),
    "curriculum": ("plr",),
    "ent_coef": ("entropy_coef",),
    "env_name": ("env", "env_id", "game"),
    "global_timesteps": ("num_env_steps",),
    "lam": ("gae_lambda", "lambda"),
    "lr": ("learning_rate",),
    "lr_schedule": ("anneal_lr",),
    "nminibatches": ("num_minibatches", "num_mini_batch"),
    "noptepochs": ("update_epochs", "ppo_epoch", "n_epochs"),
    "nsteps": ("num_steps",),
    "num_envs": ("num_processes", "n_envs"),
    "standardize_advantages": ("norm_adv", "normalize_advantage"),
    "vf_coef": ("value_loss_coef",),
}
_LONG = 10  # letters. In a shorter name, two edits often give another word, as in kl_coef


def edits(first: str, second: str) -> int:
    """How many letters must be added, dropped, replaced or swapped to turn one into the other."""
    from rapidfuzz.distance import OSA  # most commands never need it, and it takes 20 ms

    return OSA.distance(first, second)


def nearest(word: str, names: Iterable[str], prefix: str = "") -> str:
    """A hint to append to a message about an unknown name, or an empty text if there is none."""
    typed = _letters(word)
    most = 2 if len(typed) >= _LONG else 1
    distances = {
        name: 0 if typed in map(_letters, _OTHERS_NAMES.get(name, ())) else edits(typed, spelt)
        for name in names
        if abs(len(spelt := _letters(name)) - len(typed)) <= most or name in _OTHERS_NAMES
    }
    least = min([most, *distances.values()])
    close = sorted(prefix + name for name, distance in distances.items() if distance == least)
    return f" (did you mean {' or '.join(close[:3])}?)" if close else ""


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name[:200].lower())
