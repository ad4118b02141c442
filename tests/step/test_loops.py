import jax
import jax.numpy as jnp
import pytest

from elf.step.loops import is_slow_in_loops


def convolve(x):
    return jax.lax.conv(x, x, (1, 1), "SAME")


@pytest.mark.parametrize("function", [convolve, jax.jit(convolve), jax.checkpoint(convolve)])
def test_a_convolution_at_any_depth_keeps_only_the_cpu_out_of_loops(function):
    x = jnp.ones((1, 1, 2, 2))
    assert is_slow_in_loops("cpu", function, x)
    assert not is_slow_in_loops("gpu", function, x)
    assert not is_slow_in_loops("cpu", jnp.sin, x)
