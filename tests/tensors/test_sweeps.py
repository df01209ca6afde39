"""Every operator, module and method gives offloaded operands what it gives resident ones."""

import pytest

from tests.children import run_child
from tests.long import IS_LONG
from tests.tensors import sweeps

PARTS = 16 if IS_LONG else 1


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    ("sweep", "quick_samples", "least_calls"),
    [(sweeps.operators, 2, 1500), (sweeps.modules, 2, 300), (sweeps.methods, 1, 1200)],
    ids=["operators", "modules", "methods"],
)
def test_no_difference(sweep, quick_samples, least_calls, part, swap_folder):
    most_samples = None if IS_LONG else quick_samples
    found = run_child(sweep, folder=swap_folder, most_samples=most_samples, part=part, parts=PARTS)
    assert found["differences"] == []
    assert found["evictions"] > found["calls"] > least_calls / PARTS
