"""The engine's functions, compiled, and sharded where there is a mesh.

Each takes what all rows share, the rows, and one number for each shard.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import chex
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from cw_jax._jaxpr import context, explicit_sharding
from cw_jax._jaxpr.executables import has_default_layout
from cw_jax.core import engine, verdict
from cw_jax.core.result import Result
from cw_jax.core.rows import Row
from cw_jax.core.threat import Inputs
from cw_jax.execution.compiling import Placement, Program
from cw_jax.execution.layout import INPUTS, Layout, first_device

# A program holds about 500 memory mappings, and Linux kills a process that asks for more than 65,530.
PROGRAMS_KEPT = 40


class Programs(NamedTuple):
    job: engine.Job
    judge: verdict.Judge
    layout: Layout
    reuse_memory: bool = False  # If so, `advance` uses up its rows.
    saved: bool = False  # If so, the programs may come from disk.

    def clean_pass(self, inputs: Inputs, counts: chex.Array) -> Row:
        return self._clean_pass(inputs, counts)()

    def initialize(self, rows: Row, counts: chex.Array) -> Row:
        return self._initialize(rows, counts)()._replace(clean=rows.clean)

    def advance(self, rows: Row, steps: chex.Array) -> Row:
        return self._advance(rows, steps)()

    def finish(self, rows: Row, counts: chex.Array) -> tuple[Result, jax.Array]:
        return self._finish(rows, counts)()

    def prepare(self, inputs: Inputs, counts: chex.Array) -> None:
        """Compile or load every program for arguments like these. XLA works on one while Python traces the next."""
        if not isinstance((first := self._clean_pass(inputs, counts)).func, Program):
            return

        def in_turn() -> Iterator[Callable[[], object]]:
            yield first.func.prepare(*first.args)  # type: ignore[attr-defined]
            second: Any = self._initialize(rows := first.func.output, counts)  # type: ignore[attr-defined]
            yield second.func.prepare(*second.args)
            started = second.func.output._replace(clean=rows.clean)
            for later in (self._advance(started, counts), self._finish(started, counts)):
                yield later.func.prepare(*later.args)  # type: ignore[attr-defined]

        with ThreadPoolExecutor(initializer=context.settings_for_threads()) as pool:
            list(pool.map(operator.call, in_turn()))

    def _clean_pass(self, inputs: Inputs, counts: chex.Array) -> functools.partial[Any]:
        return bound(engine.clean_pass, self.layout, self.job.setting, inputs, counts, saved=self.saved)

    def _initialize(self, rows: Row, counts: chex.Array) -> functools.partial[Any]:
        return bound(engine.initialize, self.layout, self.job, rows, counts, saved=self.saved)

    def _advance(self, rows: Row, steps: chex.Array) -> functools.partial[Any]:
        hot = not self.job.is_brief
        return bound(
            engine.advance, self.layout, self.job, rows, steps, saved=self.saved, donate=self.reuse_memory, hot=hot
        )

    def _finish(self, rows: Row, counts: chex.Array) -> functools.partial[Any]:
        return bound(verdict.finish, self.layout, self.judge, rows._replace(state=None), counts, saved=self.saved)


def bound(
    function: Callable[..., Any],
    layout: Layout,
    *args: chex.ArrayTree,
    saved: bool = True,
    donate: bool = False,
    hot: bool = False,
) -> functools.partial[Any]:
    """`function(shared, rows, number, slots)` as a compiled program, ready to call on these arguments."""
    leaves, structure = jax.tree.flatten(args)
    is_traced = context.under_trace() or context.is_traced(leaves)
    # Only the outermost jit may take compiler options.
    options = () if is_traced else tuple(context.compiler_options(first_device(layout.mesh).platform, hot).items())
    placement = _placement(layout, args) if saved and not is_traced and not context.jit_is_disabled() else None
    signature = structure, tuple(map(context.type_of, leaves)), placement and context.settings()
    return functools.partial(_compiled(function, layout, options, donate, placement, signature), *args)


def can_be_saved(job: engine.Job, judge: verdict.Judge, layout: Layout) -> bool:
    """The programs hand their rows to each other, so all four must have one placement."""
    return _placement(layout, ((job, judge),)) == _placement(layout, (job.setting,))


def forget() -> None:
    """Drop every compiled program from memory."""
    _compiled.cache_clear()


def _placement(layout: Layout, args: tuple[chex.ArrayTree, ...]) -> Placement | None:
    """None leaves it to JAX, as for weights that the user has spread over a mesh."""
    if not jax.sharding.get_abstract_mesh().empty or not all(map(has_default_layout, jax.tree.leaves(args[0]))):
        return None
    if isinstance(mesh := layout.mesh, Mesh):
        return Placement(NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(INPUTS)))
    homes = {leaf.sharding for leaf in jax.tree.leaves(args) if getattr(leaf, "committed", False)}
    if mesh is not None or len(homes) > 1 or not all(isinstance(home, SingleDeviceSharding) for home in homes):
        return None
    home = homes.pop() if homes else SingleDeviceSharding(first_device(None))
    return Placement(home, home)


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _compiled(
    function: Callable[..., Any],
    layout: Layout,
    options: tuple[Any, ...],
    donate: bool,
    placement: Placement | None,
    signature: Hashable,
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
    jit = functools.partial(jax.jit, compiler_options=dict(options) or None, donate_argnums=(1,) if donate else ())
    if placement is None:
        return jit(on_mesh)
    identity = function, layout.slots, options, donate, context.settings()
    return Program(jit(on_mesh, out_shardings=placement.rows), placement, identity)
