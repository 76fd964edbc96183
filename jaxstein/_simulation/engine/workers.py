"""Eager runs: chunks of replications shared among every core and every local device."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxstein._compile import compiler_options
from jaxstein._simulation.engine.loops import run_chunk
from jaxstein._simulation.engine.moments import Moments, centred, merge
from jaxstein._simulation.engine.plan import Plan

_CPU_CHUNK_WORK = 2**33  # About a tenth of a second.
_CARD_CHUNK_WORK = 2**39
_LARGEST_CHUNK = 2**30
_VALUES_IN_FLIGHT = 2**27
# The plan has already split the long sums, and the threads here already occupy the cores.
_SKIPPED_PASSES = ("tree_reduction_rewriter", "cpu-parallel-task-assigner")


def local_devices() -> list[Any]:
    """JAX's default device if the user has chosen one, and otherwise all of its kind."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def describe(plan: Plan, devices: list[Any]) -> str:
    if plan.on_cpu:
        return f"cpu ({_cores()} core{'s' * (_cores() > 1)})"
    return f"{len(devices)} × " * (len(devices) > 1) + devices[0].device_kind


def run(plan: Plan, cross: bool, params: Any, key: Any, start: int, stop: int) -> Moments:
    """Moments of the replications from `start`, a multiple of the batch size, up to `stop`."""
    devices = local_devices()
    threads = _threads(plan, len(devices))
    chunk = _chunk_size(plan, stop - start, threads)
    starts = range(start, stop, chunk)
    runners = [_runner(plan, cross, params, key, device) for device in devices[: len(starts)]]
    jobs = (
        functools.partial(runner, first, min(chunk, stop - first))
        for runner, first in zip(itertools.cycle(runners), starts)
    )
    return functools.reduce(merge, _in_order(jobs, threads))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _threads(plan: Plan, devices: int) -> int:
    if plan.on_cpu:
        return max(1, min(max(_cores(), devices), _VALUES_IN_FLIGHT // plan.width))
    return 2 * devices  # One chunk waits in each card's queue while another runs.


def _chunk_size(plan: Plan, replications: int, threads: int) -> int:
    """Whole batches, in chunks short enough to interrupt and equal enough to finish together."""
    work = _CPU_CHUNK_WORK if plan.on_cpu else _CARD_CHUNK_WORK
    longest = min(max(work // plan.work, 1), _LARGEST_CHUNK)
    chunks = threads * -(-replications // (threads * longest))
    unit = plan.batch if plan.on_cpu else plan.batch * plan.steps
    return unit * -(-replications // (chunks * unit))


def _runner(
    plan: Plan, cross: bool, params: Any, key: Any, device: Any
) -> Callable[[int, int], Moments]:
    """Compile in the caller's thread, whose JAX settings the workers do not inherit."""
    inputs = jax.device_put((params, key), device)
    if (cross, device) not in plan.programs:
        options = compiler_options(*_SKIPPED_PASSES) if plan.on_cpu else None
        chunk = jax.jit(functools.partial(run_chunk, plan, cross))
        plan.programs[cross, device] = chunk.lower(*inputs, np.zeros(3, np.uint32)).compile(options)
    program, x64 = plan.programs[cross, device], jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def run_span(first: int, count: int) -> Moments:
        with jax.enable_x64(x64):
            totals = program(*inputs, np.array([*divmod(first, 2**32), count], np.uint32))
        return centred(jax.tree.map(lambda a: np.asarray(a, np.float64), totals), np)

    return run_span


def _in_order(jobs: Iterator[Callable[[], Moments]], threads: int) -> Iterator[Moments]:
    """The jobs' results in a fixed order. The caller only waits, so it feels Ctrl-C at once."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="jaxstein")
    pending: collections.deque[Future[Moments]] = collections.deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
