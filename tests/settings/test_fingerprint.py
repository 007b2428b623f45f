"""Which edits of a user's files change the fingerprint of a method."""

import importlib

import pytest

from train_procgen.settings.user_code import UserCode

METHOD = '''"""A method."""
import numpy as np
import shared_tools
from shared_tools import clipped

RATE, TABLE = 0.5, {}
TABLE["a"] = 1
UNUSED = 3


def helper(x):
    return x * RATE


def unrelated(x):
    return x + 1


class Base:
    scale = 2


class Mine(Base):
    """What it does."""

    def transform(self, x):
        unrelated = np.tanh(x)  # a local name
        return clipped(helper(unrelated)) + shared_tools.offset() + TABLE["a"]


class Other:
    size = 4


@shared_tools.register
def registered():
    return 40


def by_its_name():
    return 50


def configure():
    Mine.scale, Mine.hook = 7, "by_its_name"


configure()
shared_tools.LIMITS["top"] = 5

if __name__ == "__main__":
    RATE = 0.7
    SEED = 0
    TABLE.update(b=60)
    np.save("file", 70)
    for x in range(3):
        print(Other, x)
'''
TOOLS = """
def clipped(x):
    return min(x, 10)


def offset():
    return 20


def spare():
    return 30
"""


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def digest(old="", new="", encoding="utf-8"):
        assert old in METHOD + TOOLS
        for name, text in (("my_method", METHOD), ("shared_tools", TOOLS)):
            (tmp_path / f"{name}.py").write_bytes(text.replace(old, new).encode(encoding))
        return UserCode({"addon": "my_method:Mine"}).digests()["addon"]["my_method:Mine"]

    return digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("np.tanh", "np.sin"),
        ("x * RATE", "x / RATE"),
        ("0.5", "0.6"),
        ('["a"] = 1', '["a"] = 2'),
        ("scale = 2", "scale = 3"),
        ("min(x, 10)", "min(x, 11)"),
        ("return 20", "return 21"),
        ("import numpy as np", "import jax.numpy as np"),
        ("UNUSED = 3", "UNUSED = 4"),
        ("UNUSED = 3", "UNUSED = 3\nimport os"),
        ("return 40", "return 41"),
        ("return 50", "return 51"),
        ("= 7,", "= 8,"),
        ('LIMITS["top"] = 5', 'LIMITS["top"] = 6'),
        ("b=60", "b=61"),
        ("RATE = 0.7", "RATE = 0.8"),
    ],
)
def test_the_method_and_all_that_it_uses_count(digest, old, new):
    assert digest() != digest(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a local name", "# another comment"),
        ("What it does.", "More words."),
        ("x * RATE", "(\n        x*RATE\n    )"),
        ('"a"', "'a'"),
        ("\n", "\r\n"),
        ("size = 4", "size = 5"),
        ("x + 1", "x + 2"),
        ("70", "71"),
        ("SEED = 0", "SEED = 1"),
        ("range(3)", "range(5)"),
        ("return 30", "return 31"),
    ],
)
def test_comments_layout_and_other_definitions_do_not_count(digest, old, new):
    assert digest() == digest(old, new) == digest(old, new, "utf-8-sig")


def test_the_source_is_read_and_never_run(digest):
    assert digest("UNUSED = 3", "raise SystemExit") != digest()


@pytest.mark.parametrize(
    "finder",
    [
        "globals()",
        "vars(np)",
        "np.__dict__",
        "class M(metaclass=type): 0\nM",
        "getattr(np, 'a')",
        "Base.__subclasses__()",
    ],
)
def test_every_definition_counts_if_the_code_looks_names_up(digest, finder):
    old = "size = 4"
    assert digest(old, f"{old}\n{finder}") != digest(old, f"size = 5\n{finder}")


def test_two_lambdas_of_one_file_differ():
    functions = [
        lambda: 1,
        lambda: 2,
    ]
    assert len({str(UserCode({"network": each}).digests()) for each in functions}) == 2


def test_an_object_that_is_passed_in_python_has_a_fingerprint_too():
    def first(obs):
        return obs + 1

    def second(obs):
        return obs + 2

    found = [UserCode({"network": f}).digests()["network"] for f in (first, second, first)]
    digests = [digest for each in found for digest in each.values()]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    "line", ["register(entry_point='far.away:Grid')", "import_module('far.away')"]
)
def test_a_module_that_is_named_in_a_string_counts(digest, tmp_path, line):
    def with_grid(size):
        (tmp_path / "far").mkdir(exist_ok=True)
        (tmp_path / "far" / "away.py").write_text(f"SIZE = {size}")
        importlib.invalidate_caches()
        return digest("UNUSED = 3", line)

    assert with_grid(1) != with_grid(2)
