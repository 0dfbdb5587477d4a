"""One program for concrete arrays: loaded from the cache if it is there, and else compiled and saved.

If all its arguments can be described, they are the key, and a program that is found needs no tracing. If not, as with a
callback or a class of the user's, the key is the program as JAX lowers it.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from cw_jax._jaxpr import context, executables, portable
from cw_jax._jaxpr.executables import Executable, Interface
from cw_jax.files import cache


class Placement(NamedTuple):
    shared: Sharding
    rows: Sharding

    def shapes(self, shared: Any, *others: Any) -> tuple[Any, ...]:
        def placed(tree: Any, sharding: Sharding) -> Any:
            def shape(leaf: Any) -> jax.ShapeDtypeStruct:
                shape, dtype, is_weak = context.type_of(leaf)
                return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak, sharding=sharding)

            return jax.tree.map(shape, tree)

        return placed(shared, self.shared), *placed(others, self.rows)

    def leaves(self, shared: Any, *others: Any) -> list[jax.Array]:
        return [
            leaf if isinstance(leaf, jax.Array) and leaf.sharding == sharding else jax.device_put(leaf, sharding)
            for tree, sharding in ((shared, self.shared), (others, self.rows))
            for leaf in jax.tree.leaves(tree)
        ]


class Program:
    """`jitted` on arguments of one form. `identity` is all else that decides what it computes."""

    def __init__(self, jitted: Any, placement: Placement, identity: Hashable) -> None:
        self.jitted, self.placement, self.identity = jitted, placement, identity
        self.executable: Executable | None = None
        self.output: Any = None  # The shapes, once `prepare` has run.
        self.is_ready = False

    def __call__(self, *args: Any) -> Any:
        if not self.is_ready:
            self.prepare(*args)()
        return self.jitted(*args) if self.executable is None else self.executable(self.placement.leaves(*args))

    def prepare(self, *args: Any) -> Callable[[], object]:
        """Do Python's part, on arrays or their shapes. Returns XLA's part, which another thread can do."""
        if self.is_ready:
            return lambda: None
        shapes = self.placement.shapes(*args)
        leaves, structure = jax.tree.flatten(shapes)
        if (key := self._key(structure, leaves)) and (entry := cache.read(key)):
            header, _, code = entry.partition(b"\n")
            with contextlib.suppress(portable.NotPortable):  # A class that it names has not been imported.
                interface = Interface.decoded(header, structure, self.placement.rows)
                self.output = interface.output
                return lambda: self._load(code, interface) or self._lower(shapes, key)()
        return self._lower(shapes, key)

    def _lower(self, shapes: tuple[Any, ...], key: str | None) -> Callable[[], object]:
        traced = self.jitted.trace(*shapes)
        self.output = executables.outputs(traced, self.placement.rows)
        if not executables.is_plain(traced):
            self.is_ready = True
            return lambda: None
        interface = Interface.of(lowered := traced.lower(), self.output)
        if key:
            with contextlib.suppress(portable.NotPortable):
                header = interface.encoded(jax.tree.structure(shapes))
                return lambda: self._compile(lowered, interface, key, header + b"\n")
        code = cache.read(key) if (key := self._key() and self._key(lowered.as_text())) else None
        return lambda: None if code and self._load(code, interface) else self._compile(lowered, interface, key, b"")

    def _load(self, code: bytes, interface: Interface) -> bool:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self.executable, self.is_ready = Executable.load(code, interface, self.placement.rows), True
        return self.is_ready

    def _compile(self, lowered: jax.stages.Lowered, interface: Interface, key: str | None, header: bytes) -> None:
        self.executable, self.is_ready = (executable := Executable.compiled(lowered, interface)), True
        if key and executable.is_fresh:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not every backend can save a program.
                cache.write(key, header + executable.code())

    def _key(self, *description: Any) -> str | None:
        # Hosts must compile together.
        if cache.size_limit() and self.placement.rows.is_fully_addressable:
            with contextlib.suppress(portable.NotPortable, jax.errors.JaxRuntimeError):
                return portable.digest((self.identity, executables.hardware(self.placement.rows), description))
        return None
