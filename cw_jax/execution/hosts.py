"""Moving arrays to and from a mesh, which may span several processes that all make the same call."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cw_jax.execution.layout import INPUTS, AnyMesh


class Hosts(NamedTuple):
    mesh: AnyMesh | None

    @property
    def several(self) -> bool:
        return isinstance(self.mesh, Mesh) and self.mesh.is_multi_process

    def replicate(self, tree: chex.ArrayTree) -> chex.ArrayTree:
        return self._put(tree, PartitionSpec())

    def shard(self, tree: chex.ArrayTree) -> chex.ArrayTree:
        return self._put(tree, PartitionSpec(INPUTS))

    def fetch(self, tree: chex.ArrayTree) -> chex.ArrayTree:
        """Whole NumPy arrays, in every process."""
        return multihost_utils.process_allgather(tree, tiled=True) if self.several else jax.device_get(tree)

    def least(self, value: chex.Array) -> chex.Array:
        """The minimum over processes, so that they all take the same decision."""
        return multihost_utils.process_allgather(np.asarray(value)).min(0) if self.several else value

    def _put(self, tree: chex.ArrayTree, spec: PartitionSpec) -> chex.ArrayTree:
        sharding = None if self.mesh is None else NamedSharding(self.mesh, spec)
        if not self.several:
            return jax.device_put(tree, sharding)

        def put(leaf: chex.Array) -> jax.Array:
            """Between hosts, JAX takes only plain arrays, and checks that all hosts gave the same."""
            if jax.dtypes.issubdtype((leaf := jnp.asarray(leaf)).dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(put(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            return jax.device_put(np.asarray(leaf), sharding)

        return jax.tree.map(put, tree)
