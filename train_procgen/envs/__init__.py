"""Procgen's and Gymnasium's environments, behind the one interface `VecEnv`."""
