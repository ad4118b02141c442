"""Replaces operations in a traced function, after its gradients have been taken."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun

Rule = Callable[[JaxprEqn], Callable[..., Any] | None]
"""It returns a function of an operation's inputs to take its place, or None to leave the operation as it is."""


def call_rewritten(rule: Rule, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, with the rule applied to each operation, also inside loops and branches."""
    # As a call of its own, the function is one operation to trace again, however large it is.
    program, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
    results = jaxpr_as_fun(_Rewriter(rule).rewritten(program))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def without_output(equation: JaxprEqn) -> Callable[..., Any] | None:
    """A rule for a program that only inspects a loss. What that prints or sends should come from the steps alone."""
    is_output = equation.primitive.name in ("debug_print", "debug_callback", "io_callback") and not equation.outvars
    return (lambda *_: ()) if is_output else None


class _Rewriter:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._done: dict[int, Any] = {}
        """The layers of a model share their inner programs. They go on doing so, and are lowered only once."""

    def rewritten(self, value: Any) -> Any:
        """Returns a program with its operations replaced. Any other value stays as it is."""
        if type(value) is tuple:
            return tuple(map(self.rewritten, value))
        if not hasattr(value, "eqns"):
            return value
        if id(value) not in self._done:
            if isinstance(value, Jaxpr):
                self._done[id(value)] = value.replace(eqns=[self._equation(equation) for equation in value.eqns])
            else:  # Older versions of JAX wrap a program and its constants in another class.
                self._done[id(value)] = value.replace(jaxpr=self.rewritten(value.jaxpr))
        return self._done[id(value)]

    def _equation(self, equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name == "pallas_call":  # Whoever wrote a kernel has chosen its types and layouts.
            return equation
        inner = {name: self.rewritten(value) for name, value in equation.params.items()}
        if any(inner[name] is not value for name, value in equation.params.items()):
            equation = equation.replace(params=inner)
        replacement = self._rule(equation)
        if replacement is None:
            return equation
        with equation.ctx.manager:  # Inside a `shard_map`, this has the mesh of one device's part.
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*(variable.aval for variable in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)
