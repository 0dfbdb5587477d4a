"""Working on traced arrays whose types name the axes of the user's mesh, as under `jax.set_mesh`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from cw_jax._jaxpr.context import is_traced


def replicated(tree: Any, mesh: AbstractMesh | None = None) -> Any:
    """Each traced array whole on every device, and typed for `mesh` in place of its own."""

    def whole(leaf: Any) -> Any:
        if not is_traced(leaf) or (own := jax.typeof(leaf).sharding.mesh).empty or not own.explicit_axes:
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(mesh or own, PartitionSpec()))

    return jax.tree.map(whole, tree)


def on_mesh(function: Callable[..., Any], mesh: Mesh | AbstractMesh | None, *args: Any) -> Any:
    """`function(*args)` under `mesh`, or else under the user's. That may be set, or only named by the arrays' types."""
    typed = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args) if is_traced(leaf))
    if (outer := next((own for own in typed if own.explicit_axes), jax.sharding.get_abstract_mesh())).empty:
        return function(*args)
    inner, args = outer if mesh is None else mesh.abstract_mesh, replicated(args)
    with jax.sharding.use_abstract_mesh(inner):
        outputs = function(*replicated(args, inner))
    return jax.sharding.reshard(outputs, NamedSharding(outer, PartitionSpec())) if outer.explicit_axes else outputs
