"""Moving arrays to and from a mesh, which may span several processes that all make the same call."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from cw_jax.core.layout import INPUTS


class Hosts(NamedTuple):
    mesh: Any

    @property
    def several(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def replicate(self, tree: Any) -> Any:
        return self._put(tree, PartitionSpec())

    def shard(self, tree: Any) -> Any:
        return self._put(tree, PartitionSpec(INPUTS))

    def fetch(self, tree: Any) -> Any:
        """Whole NumPy arrays, in every process."""
        return multihost_utils.process_allgather(tree, tiled=True) if self.several else jax.device_get(tree)

    def least(self, value: Any) -> Any:
        """The minimum over processes, so that they all take the same decision."""
        return multihost_utils.process_allgather(np.asarray(value)).min(0) if self.several else value

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = None if self.mesh is None else NamedSharding(self.mesh, spec)
        if not self.several:
            return jax.device_put(tree, sharding)

        def put(leaf: Any) -> jax.Array:
            """Between hosts, JAX takes only plain arrays, and checks that all hosts gave the same."""
            if jax.dtypes.issubdtype((leaf := jnp.asarray(leaf)).dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(put(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            return jax.device_put(np.asarray(leaf), sharding)

        return jax.tree.map(put, tree)
