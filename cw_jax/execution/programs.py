"""The engine's functions, compiled, and sharded where there is a mesh.

Each takes the job, its rows, and one number for each shard.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from cw_jax.core import engine
from cw_jax.core.layout import INPUTS, first_device
from cw_jax.core.result import Result

# A program holds about 500 memory mappings, and Linux kills a process that asks for more than 65,530.
PROGRAMS_KEPT = 40
UNLIMITED = np.int32(2**31 - 1)


def compiler_options(mesh: Any) -> dict[str, Any]:
    if first_device(mesh).platform != "cpu":
        return {}
    # XLA leaves AVX-512 off unless asked. Its older emitters, gone in jax 0.11, halve the compile time.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_cpu_prefer_vector_width": 512, **older}


def pose(job: engine.Job, inputs: Any, counts: Any) -> engine.Row:
    return _bound_pose(job, inputs, counts)()


def start(job: engine.Job, inputs: Any, counts: Any) -> engine.Row:
    rows = pose(job, inputs, counts)
    state, passes = _bound(engine.begin, job, rows, counts)()
    return rows._replace(state=state, passes=passes)


def advance(job: engine.Job, rows: engine.Row, steps: Any) -> engine.Row:
    """Uses up `rows`, whose memory the new ones take over."""
    return _bound(engine.advance, job, rows, steps)()


def finish(job: engine.Job, rows: engine.Row, counts: Any) -> Result:
    return _bound_finish(job, rows, counts)()


def solve(job: engine.Job, inputs: Any, counts: np.ndarray) -> Result:
    """From start to finish."""
    return finish(job, advance(job, start(job, inputs, counts), np.full_like(counts, UNLIMITED)), counts)


def prepare(job: engine.Job, inputs: Any, counts: Any) -> None:
    """Compile every program for arguments like these. XLA works on one while Python traces the next."""
    if not _foreseeable((job, inputs)) or (done := _prepared(_signature((job, inputs)))).is_set():
        return
    # The rows' sharding must be spelt as JAX will spell it, or the programs would compile again.
    layout, homes = job.setting.layout, _homes((job, inputs))
    if layout.mesh is not None:
        sharding: Any = NamedSharding(layout.mesh, PartitionSpec(INPUTS) if layout.shards > 1 else PartitionSpec())
    elif all(isinstance(home, SingleDeviceSharding) for home in homes):
        sharding = homes[0] if homes else None
    else:
        return

    def output(program: Any) -> Any:
        shapes = program.func.eval_shape(*program.args)
        return jax.tree.map(lambda shape: shape.update(sharding=sharding), shapes)

    def lowered(program: Any) -> jax.stages.Lowered:
        return program.func.lower(*program.args)

    def in_turn() -> Iterator[functools.partial[Any]]:
        yield (posing := _bound_pose(job, inputs, counts))
        beginning = _bound(engine.begin, job, rows := output(posing), counts)
        yield _bound(engine.advance, job, rows._replace(state=output(beginning)[0]), counts)
        yield beginning
        yield _bound_finish(job, rows, counts)

    with ThreadPoolExecutor() as pool:
        list(pool.map(jax.stages.Lowered.compile, map(lowered, in_turn())))
    done.set()


def forget() -> None:
    """Drop every compiled program."""
    _prepared.cache_clear()
    _jitted.cache_clear()


def movable(args: Any) -> bool:
    """Whether these arrays could be worked on in another thread, on the default device."""
    return _foreseeable(args) and all(home.device_set == {first_device(None)} for home in _homes(args))


def _foreseeable(args: Any) -> bool:
    """Whether a call on these would compile a program of its own, placed by the arrays alone."""
    return not (_under_trace(args) or jax.config.values["jax_disable_jit"]) and jax.sharding.get_abstract_mesh().empty


def _under_trace(args: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in [jax.lax.neg(np.int32(0)), *jax.tree.leaves(args)])


def _homes(args: Any) -> list[Any]:
    return [leaf.sharding for leaf in jax.tree.leaves(args) if getattr(leaf, "committed", False)]


def _bound_pose(job: engine.Job, inputs: Any, counts: Any) -> functools.partial[Any]:
    # The clean input's distance is 0 in every norm, so all attacks share this program.
    setting = job.setting.replace(norm="l2", threat=job.setting.threat.replace(channel_axis=None))
    return _bound(engine.pose, _without_method(job.replace(setting=setting)), inputs, counts)


def _bound_finish(job: engine.Job, rows: engine.Row, counts: Any) -> functools.partial[Any]:
    return _bound(engine.finish, _without_method(job), rows._replace(state=None), counts)


def _without_method(job: engine.Job) -> engine.Job:
    layout = dataclasses.replace(job.setting.layout, capacity=1)
    return job.replace(method=None, setting=job.setting.replace(layout=layout))


def _bound(function: Callable[..., Any], *args: Any) -> functools.partial[Any]:
    options = None if _under_trace(args) else tuple(compiler_options(args[0].setting.layout.mesh).items())
    return functools.partial(_jitted(function, options, _signature(args)), *args)


def _signature(args: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(args)
    return structure, tuple(map(np.shape, leaves))


@functools.lru_cache(maxsize=PROGRAMS_KEPT // 4)
def _prepared(signature: Hashable) -> threading.Event:
    return threading.Event()


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _jitted(function: Callable[..., Any], options: tuple[Any, ...] | None, signature: Hashable) -> Callable[..., Any]:
    """A new function for each signature, so that dropping it from this cache frees its program."""

    def on_shard(job: engine.Job, rows: Any, numbers: jax.Array) -> Any:
        return function(job, rows, numbers[0])

    def on_mesh(job: engine.Job, rows: Any, numbers: jax.Array) -> Any:
        mesh, split = job.setting.layout.mesh, PartitionSpec(INPUTS)
        if mesh is None:
            return on_shard(job, rows, numbers)
        # Each shard loops for as long as its own rows need. With check_vma, JAX would sum gradients over shards.
        specs = (PartitionSpec(), split, split)
        return jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(job, rows, numbers)

    on_mesh.__name__ = function.__name__
    # Only the outermost jit may take compiler options, or reuse its arguments' memory.
    if options is None:
        return jax.jit(on_mesh)
    return jax.jit(on_mesh, compiler_options=dict(options), donate_argnums=(1,) if function is engine.advance else ())
