"""Drawing takes most of graph's time, so only the tests that ask for `figures` draw."""

import pytest

from train_procgen.analysis import plots


@pytest.fixture
def figures(monkeypatch):
    """Draw and save the figures as graph does, and collect them in this list."""
    saved, save = [], plots.save_figure

    def save_and_keep(figure, path):
        save(figure, path)
        saved.append(figure)

    monkeypatch.setattr(plots, "save_figure", save_and_keep)
    return saved


@pytest.fixture(autouse=True)
def empty_figures(request, monkeypatch):
    """In other tests a figure is still built, but its file is left empty."""
    if "figures" not in request.fixturenames:
        monkeypatch.setattr(plots, "save_figure", lambda figure, path: path.touch())
