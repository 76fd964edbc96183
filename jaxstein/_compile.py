"""`jax.jit` with the XLA options that suit long elementwise passes and sums on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxstein._tracing.constants import concretely
from jaxstein._tracing.sums import apply_with_blocked_sums
from jaxstein._tracing.walker import rewrite

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Library fusions split a loop of small operations into separate passes over memory.
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_HASTY_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_staging() -> bool:
    """Whether even operations on constants are being recorded, as they are inside `jax.jit`."""
    return get_opaque_trace_state() != _untraced() and is_traced(_identity(np.False_))


def stored_once(unknown: jax.Array, compute: Callable[[], jax.Array]) -> jax.Array:
    """`compute()`, written to memory once, where XLA would recompute it inside each consumer.

    A branch on any `unknown` integer does this on a CPU. Some versions fuse through a barrier.
    """
    result, always = jax.eval_shape(compute), jax.lax.optimization_barrier(unknown) % 2 < 2
    return jax.lax.cond(always, compute, lambda: jax.numpy.zeros(result.shape, result.dtype))


def tuned_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for values alone and outside any trace, where it can take compiler options."""
    if jax.default_backend() != "cpu":
        return jax.jit(fn)
    options = compiler_options("tree_reduction_rewriter")
    return jax.jit(rewrite(fn, apply_with_blocked_sums), compiler_options=options)


def hasty_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for arrays so small that compiling takes longer than running."""
    if jax.default_backend() != "cpu":
        return jax.jit(fn)
    return jax.jit(fn, compiler_options=_known(_HASTY_OPTIONS))


@functools.cache
def compiler_options(*skipped_passes: str) -> dict[str, Any]:
    """The tuned options that this XLA accepts. They are not stable API, and are only for speed."""
    options = dict(_CPU_OPTIONS)
    if skipped_passes:
        options["xla_disable_hlo_passes"] = ",".join(skipped_passes)
    return _known(options)


def _known(options: dict[str, Any]) -> dict[str, Any]:
    if _accepted(options):
        return options
    return {name: value for name, value in options.items() if _accepted({name: value})}


@functools.cache
def _untraced() -> Any:
    return concretely(get_opaque_trace_state)


@jax.jit
def _identity(x: Any) -> Any:
    return x


def _accepted(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile(options)
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
