"""What a part keeps in its attributes comes back from a checkpoint exactly, and with its type."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
from reference import seeded_weights
from toys import SMALL

from train_procgen.core.attributes import Attributes
from train_procgen.runtime.backend import tf
from train_procgen.storage.checkpoint import Checkpoint, read_checkpoint, write_checkpoint


class Owner:
    def __init__(self, **attributes):
        vars(self).update(attributes, state={})


def launched(**attributes):
    kept = Attributes(Owner(**attributes), ("state",))
    kept.adopt()
    kept.note_setup()
    return kept


def stored(attributes, folder):
    checkpoint = Checkpoint(SMALL, seeded_weights(SMALL), progress=attributes.export_state())
    write_checkpoint(folder / "file", checkpoint)
    return read_checkpoint(folder / "file").progress


def test_data_keeps_its_types(tmp_path):
    values = {
        "numbers": [np.float32(0.1), np.float64(0.1), np.int8(3), np.bool_(True), 2**70, 1.0, True],
        "arrays": (np.zeros((), np.float16), np.arange(3, dtype=np.uint8), np.zeros((0, 2))),
        "keys": {7: None, (1, "a"): float("nan"), "array": {"array": 1}, "__type__": "tuple"},
        "others": [{1, 2}, frozenset([3]), deque([1], 4), Counter("aab"), OrderedDict(b=1, a=2)],
        "tensor": tf.constant([1.5]),
    }
    first, second = launched(), launched()
    first.owner.state.update(values)
    assert second.restore_state(stored(first, tmp_path)) == []
    assert repr(second.owner.state) == repr(values)
    found = [*second.owner.state["numbers"], *second.owner.state["arrays"]]
    assert list(map(type, found)) == list(map(type, [*values["numbers"], *values["arrays"]]))


def test_objects_from_setup_are_refilled_and_shared_ones_stay_shared(tmp_path):
    def launch(budget):
        counts, both = defaultdict(int), np.zeros(2)
        generators = [random.Random(0), np.random.RandomState(0), np.random.default_rng(0)]
        return launched(
            **{"counts": counts, "helper": Owner(counts=counts), "a": both, "b": both},
            **{"moments": SimpleNamespace(mean=0.0), "generators": generators},
            **{"budget": budget, "gone": 1},
        )

    first, second = launch(budget=1), launch(budget=2)
    old, new = first.owner, second.owner
    old.counts[3] += 1
    old.a, old.moments.mean = np.ones(2), 0.5
    old.b += 2
    old.later = old.state["later"] = [1]
    del old.gone
    for generator in old.generators:
        generator.random()
    assert second.made_otherwise(stored(first, tmp_path)) == ["Owner.budget"]
    assert second.restore_state(stored(first, tmp_path)) == []
    assert new.helper.counts is new.counts and (new.counts[3], new.counts[4]) == (1, 0)
    assert (new.a.tolist(), new.b.tolist(), new.moments.mean) == ([1, 1], [2, 2], 0.5)
    assert new.later is new.state["later"] and not hasattr(new, "gone")
    assert [each.random() for each in new.generators] == [each.random() for each in old.generators]
    assert new.budget == 1


def test_a_resume_refuses_what_the_unbroken_run_would_and_reports_a_missing_object(tmp_path):
    first, second = launched(helper=Owner(count=0)), launched()
    first.owner.helper.count, first.owner.scratch = 1, object()
    assert second.restore_state(stored(first, tmp_path)) == ["Owner.helper"]
    for owner in (first.owner, second.owner):
        with pytest.raises(ValueError, match=r"Owner\.scratch holds a object"):
            _ = owner.scratch
        owner.scratch = 1
        assert owner.scratch == 1
