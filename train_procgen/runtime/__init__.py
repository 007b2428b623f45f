"""Ranks, devices and threads."""
