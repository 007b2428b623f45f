"""A hint is for a typing error, or for another project's name of one of our options."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from train_procgen.settings.spelling import edits, nearest
from train_procgen.settings.training import FLAGS


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("nstpes", "nsteps"), ("Num-Envs", "num_envs"), ("distrbuton_mode", "distribution_mode")),
        *(("clip_coef", "cliprange"), ("num_env_steps", "global_timesteps"), ("gae-lambda", "lam")),
        *(("kl_coef", None), ("num_evals", None), ("log_interval", None), ("aug_coef", None)),
        *(("num_test_levels", None), ("buffer_size", None), ("x" * 100_000, None)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_hint_never_leads_to_another_setting(typed, meant):
    assert nearest(typed, FLAGS) == (f" (did you mean {meant}?)" if meant else "")


def test_equally_close_names_are_all_given():
    assert nearest("ppo", ["ppo2", "ppg", "daac"], "--") == " (did you mean --ppg or --ppo2?)"


@given(st.text("abc", max_size=6), st.text("abc", max_size=6))
def test_edits_are_symmetric_and_bounded_by_the_lengths(first, second):
    assert abs(len(first) - len(second)) <= edits(first, second) == edits(second, first)
    assert edits(first, second) <= max(len(first), len(second))
    assert (edits(first, second) == 0) == (first == second)
