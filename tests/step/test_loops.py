import jax
import jax.numpy as jnp
import pytest

from elf.diagnostics.programs import convolves
from elf.step import control_flow


def convolve(x):
    return jax.lax.conv(x, x, (1, 1), "SAME")


def choice(platform, function, flops=0):
    jaxpr = jax.make_jaxpr(function)(jnp.ones((1, 1, 2, 2)))
    return control_flow.choose(platform, has_convolution=convolves(jaxpr), needs_nesting=False, flops_per_device=flops)


@pytest.mark.parametrize("function", [convolve, jax.jit(convolve), jax.checkpoint(convolve)])
def test_a_convolution_at_any_depth_keeps_only_the_cpu_out_of_loops(function):
    assert not choice("cpu", function).loops_over_steps and choice("cpu", function).unrolls_micro_batches
    assert choice("gpu", function).loops_over_steps and not choice("gpu", function).unrolls_micro_batches
    assert choice("cpu", jnp.sin).loops_over_steps


def test_only_a_gpu_runs_long_steps_one_at_a_time():
    assert [choice(platform, jnp.sin, 1e13).loops_over_steps for platform in ("cpu", "gpu", "tpu")] == [
        True,
        False,
        True,
    ]
