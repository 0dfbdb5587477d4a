"""Several devices and hosts, and the arithmetic of accelerators."""

import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

import cw_jax as cw
from cw_jax._jaxpr import jaxprs
from cw_jax.models import arithmetic
from tests.known import ALL, X, assert_real, run, two_classes
from tests.scenarios import launch


@pytest.mark.parametrize("scenario", ["eight_devices", "one_input_on_eight_devices"])
def test_simulated_devices_agree_with_one(scenario):
    assert launch(scenario).wait() == 0


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    hosts = [launch("host", port, index, tmp_path) for index in range(2)]
    try:
        assert [host.wait(200) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


def test_a_mesh_must_be_one():
    with pytest.raises(TypeError, match="make_mesh"):
        run(ALL["l2"], two_classes(), X, mesh=jax.devices())


def exported(attack, model, x, mesh):
    placed = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=mesh and NamedSharding(mesh, PartitionSpec()))
    program = jax.jit(lambda x: attack(model, x, levels=256, mesh=mesh).x)
    return jax.export.export(program, platforms=["tpu"])(placed)


@pytest.mark.parametrize("name", ALL)
def test_lowers_for_eight_tpu_cores(name, mnist):
    program = exported(ALL[name], mnist, cw.zoo.digits(13)[0], AbstractMesh((8,), ("cores",)))
    assert program.nr_devices == 8
    assert "select_and_scatter" in program.mlir_module(), "the CPU's rewrites reached an accelerator"
    assert "all_reduce" not in program.mlir_module(), "something flows between inputs"


@pytest.mark.parametrize("mesh", [None, AbstractMesh((8,), ("cores",))])
def test_one_input_lowers_for_tpu(mesh, mnist):
    program = exported(cw.attacks.l2(search=cw.search.parallel(), restarts=2), mnist, cw.zoo.digits(1)[0], mesh)
    assert ("all_gather" in program.mlir_module()) == (mesh is not None)


def with_rounded_products(model, bits):
    """The model as an accelerator runs it, with the factors of every product cut to this many mantissa bits."""

    def rounded(equation):
        if equation.primitive.name not in arithmetic.PRODUCTS:
            return equation
        product = jax.jit(
            lambda *factors: equation.primitive.bind(
                *(jax.lax.reduce_precision(factor, 8, bits) for factor in factors), **equation.params
            )
        )
        (call,) = jax.make_jaxpr(product)(*(atom.aval for atom in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return lambda x: jax.extend.core.jaxpr_as_fun(jaxprs.edited(jax.make_jaxpr(model)(x), rounded))(x)[0]


@pytest.mark.parametrize(("bits", "error"), [(10, arithmetic.TF32_ERROR), (7, arithmetic.BFLOAT16_ERROR)])
@pytest.mark.parametrize("net", ["mnist", "mnist-distilled"])
def test_successes_survive_an_accelerators_rounding(net, bits, error):
    model, (x, labels) = cw.zoo.load(net), cw.zoo.digits(24)
    coarse, attack = with_rounded_products(model, bits), cw.attacks.minimal("l2", passes=50)
    assert arithmetic.arithmetic_of(cw.tracing.trace(coarse, x), jnp.float32).declared_error == error
    result = run(attack, coarse, x, labels)
    # The same hardware may take another kernel for another batch, which rounds elsewhere or not at all.
    assert_real(result, coarse, x)
    assert_real(result, with_rounded_products(model, bits + 1), x)
    assert_real(result, model, x)
    assert np.mean(result.distance / run(attack, model, x, labels).distance) < 1.06
