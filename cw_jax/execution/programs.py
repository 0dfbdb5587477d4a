"""The engine's functions, compiled, and sharded where there is a mesh.

Each takes what all rows share, the rows, and one number for each shard.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cw_jax._jaxpr import context, explicit_sharding
from cw_jax.core import engine, verdict
from cw_jax.core.result import Result
from cw_jax.core.rows import Row
from cw_jax.core.threat import Inputs
from cw_jax.execution.layout import INPUTS, Layout, first_device

# A program holds about 500 memory mappings, and Linux kills a process that asks for more than 65,530.
PROGRAMS_KEPT = 40


class Programs(NamedTuple):
    job: engine.Job
    judge: verdict.Judge
    layout: Layout
    reuse_memory: bool = False  # If so, `advance` uses up its rows.

    def clean_pass(self, inputs: Inputs, counts: chex.Array) -> Row:
        return self._clean_pass(inputs, counts)()

    def initialize(self, rows: Row, counts: chex.Array) -> Row:
        return bound(engine.initialize, self.layout, self.job, rows, counts)()._replace(clean=rows.clean)

    def advance(self, rows: Row, steps: chex.Array) -> Row:
        return self._advance(rows, steps)()

    def finish(self, rows: Row, counts: chex.Array) -> tuple[Result, jax.Array]:
        return self._finish(rows, counts)()

    def prepare(self, inputs: Inputs, counts: chex.Array) -> None:
        """Compile every program for arguments like these. XLA works on one while Python traces the next."""
        args = (self.job, self.judge, inputs)
        if context.jit_is_disabled() or (done := _prepared(self.layout, _signature(args))).is_set():
            return
        # The rows' sharding must be spelt as JAX will spell it, or the programs would compile again.
        homes = [leaf.sharding for leaf in jax.tree.leaves(args) if getattr(leaf, "committed", False)]
        if self.layout.mesh is not None:
            homes = [
                NamedSharding(self.layout.mesh, PartitionSpec(INPUTS) if self.layout.shards > 1 else PartitionSpec())
            ]
        elif any(isinstance(home, NamedSharding) for home in homes):
            return

        def output(program: Any) -> Any:
            shapes = program.func.eval_shape(*program.args)
            return jax.tree.map(lambda shape: shape.update(sharding=homes[0] if homes else None), shapes)

        def lowered(program: Any) -> jax.stages.Lowered:
            return program.func.lower(*program.args)

        def in_turn() -> Iterator[functools.partial[Any]]:
            yield (first := self._clean_pass(inputs, counts))
            second = bound(engine.initialize, self.layout, self.job, rows := output(first), counts)
            yield self._advance(started := output(second)._replace(clean=rows.clean), counts)
            yield second
            yield self._finish(started, counts)

        with ThreadPoolExecutor() as pool:
            list(pool.map(jax.stages.Lowered.compile, map(lowered, in_turn())))
        done.set()

    def _clean_pass(self, inputs: Inputs, counts: chex.Array) -> functools.partial[Any]:
        return bound(engine.clean_pass, self.layout, self.job.setting, inputs, counts)

    def _advance(self, rows: Row, steps: chex.Array) -> functools.partial[Any]:
        return bound(engine.advance, self.layout, self.job, rows, steps, donate=self.reuse_memory)

    def _finish(self, rows: Row, counts: chex.Array) -> functools.partial[Any]:
        return bound(verdict.finish, self.layout, self.judge, rows._replace(state=None), counts)


def bound(
    function: Callable[..., Any], layout: Layout, *args: chex.ArrayTree, donate: bool = False
) -> functools.partial[Any]:
    """`function(shared, rows, number, slots)` as a compiled program, ready to call on these arguments."""
    # Only the outermost jit may take compiler options.
    options = {} if context.under_trace() else context.compiler_options(first_device(layout.mesh).platform)
    return functools.partial(_jitted(function, layout, tuple(options.items()), donate, _signature(args)), *args)


def forget() -> None:
    """Drop every compiled program."""
    _prepared.cache_clear()
    _jitted.cache_clear()


def _signature(args: chex.ArrayTree) -> Hashable:
    leaves, structure = jax.tree.flatten(args)
    return structure, tuple(map(np.shape, leaves))


@functools.lru_cache(maxsize=PROGRAMS_KEPT // 4)
def _prepared(layout: Layout, signature: Hashable) -> threading.Event:
    return threading.Event()


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _jitted(
    function: Callable[..., Any], layout: Layout, options: tuple[Any, ...], donate: bool, signature: Hashable
) -> Callable[..., Any]:
    """A new function for each signature, so that dropping it from this cache frees its program."""

    def on_shard(shared: chex.ArrayTree, rows: chex.ArrayTree, numbers: jax.Array) -> chex.ArrayTree:
        return function(shared, rows, numbers[0], layout.slots)

    def on_mesh(*args: chex.ArrayTree) -> chex.ArrayTree:
        if layout.mesh is None:
            return explicit_sharding.on_mesh(on_shard, None, *args)
        # Each shard loops for as long as its own rows need. With check_vma, JAX would sum gradients over shards.
        split = PartitionSpec(INPUTS)
        specs = (PartitionSpec(), split, split)
        mapped = jax.shard_map(on_shard, mesh=layout.mesh, in_specs=specs, out_specs=split, check_vma=False)
        return explicit_sharding.on_mesh(mapped, layout.mesh, *args)

    on_mesh.__name__ = function.__name__
    return jax.jit(on_mesh, compiler_options=dict(options) or None, donate_argnums=(1,) if donate else ())
