import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from elf.diagnostics import programs
from elf.optim.muon import map_matrices
from elf.selectors import Layout
from tests.accelerators import mesh

LAYOUTS = {"wide": Layout(1, 4, 12), "tall": Layout(1, 12, 4), "scanned": Layout(3, 4, 12), "alone": Layout(1, 5, 7)}
LAYOUTS |= {"only rows divide": Layout(5, 4, 7), "nothing divides": Layout(5, 3, 7)}


def cubed(stack):
    return stack @ stack.mT @ stack


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1, 2), (2, 2, 1), (3, 1, 1)])
def test_on_any_mesh_each_matrix_gets_its_own_result(sizes):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(x.stack, x.inputs, x.outputs)).astype(np.float32) for name, x in LAYOUTS.items()}
    with mesh(*sizes):
        found = jax.jit(lambda given: map_matrices(cubed, given, LAYOUTS))({n: x.squeeze() for n, x in arrays.items()})
    for name, array in arrays.items():
        np.testing.assert_allclose(found[name], cubed(array).squeeze(), atol=1e-4)


@pytest.mark.parametrize("sizes", [(4, 1, 1), (1, 2, 2)])
def test_a_device_multiplies_only_its_share_of_the_matrices_and_each_of_them_whole(sizes):
    layouts = {str(number): Layout(1, 4, 12) for number in range(7)}
    with mesh(*sizes):
        lowered = jax.jit(lambda given: map_matrices(cubed, given, layouts)).lower(
            dict.fromkeys(layouts, np.ones((4, 12)))
        )
    program = lowered.compile().as_text()
    assert set(re.findall(r"= f32\[([\d,]+)\]\S* dot\(", program)) == {"2,4,4", "2,4,12"}
    assert "all-reduce" not in program


@pytest.mark.parametrize("columns", [32, 33])
@pytest.mark.parametrize("sizes", [(1, 4, 1), (1, 2, 2), (2, 2, 1)])
def test_no_device_holds_a_whole_stack_even_if_its_columns_do_not_divide(sizes, columns):
    layouts, by_rows = {"stack": Layout(8, 16, columns)}, PartitionSpec(None, "fsdp")
    with mesh(*sizes):
        function = jax.jit(lambda x: map_matrices(cubed, x, layouts), in_shardings=by_rows, out_shardings=by_rows)
        text = function.lower({"stack": np.ones((8, 16, columns), np.float32)}).compile().as_text()
    largest = max(array.size for line in programs.parse_hlo(text, 4).instructions() for array in line.results)
    assert largest < 8 * 16 * columns
