"""The choices of `task.remat`: what a block keeps for the backward pass, and so need not compute again."""

from typing import Any, Literal

import jax

from elf.kernels import attention

Remat = Literal[False, True, "attention", "dots"] | bool


def policy(remat: Remat) -> Any:
    """Returns the policy for `jax.checkpoint`. With `True`, a block keeps only its input."""
    return _POLICIES.get(remat)


_policies = jax.checkpoint_policies
_ATTENTION = _policies.save_from_both_policies(
    _policies.save_only_these_names(attention.OUTPUT_NAME), attention.is_cudnn
)
_POLICIES: dict[Remat, Any] = {
    "attention": _ATTENTION,
    "dots": _policies.save_from_both_policies(_ATTENTION, _policies.dots_with_no_batch_dims_saveable),
}
