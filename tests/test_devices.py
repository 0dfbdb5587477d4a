"""Several devices and hosts, and lowering for accelerators."""

import socket

import jax
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

import cw_jax as cw
from tests.known import ALL, X, run, two_classes
from tests.scenarios import launch


@pytest.mark.parametrize("scenario", ["eight_devices", "one_input_on_eight_devices"])
@pytest.mark.slow
def test_simulated_devices_agree_with_one(scenario):
    assert launch(scenario).wait() == 0


@pytest.mark.parametrize("scenario", ["options_on_four_devices", "a_pytorch_module_on_four_devices"])
@pytest.mark.slow
def test_on_four_devices(scenario):
    if "pytorch" in scenario:
        pytest.importorskip("torch")
    assert launch(scenario).wait() == 0


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_lowers_for_eight_tpu_cores(name, mnist):
    program = exported(ALL[name], mnist, cw.zoo.digits(13)[0], AbstractMesh((8,), ("cores",)))
    assert program.nr_devices == 8
    assert "select_and_scatter" in program.mlir_module(), "the CPU's rewrites reached an accelerator"
    assert "all_reduce" not in program.mlir_module(), "something flows between inputs"


@pytest.mark.parametrize("mesh", [None, AbstractMesh((8,), ("cores",))])
@pytest.mark.slow
def test_one_input_lowers_for_tpu(mesh, mnist):
    program = exported(cw.attacks.l2(search=cw.search.parallel(), restarts=2), mnist, cw.zoo.digits(1)[0], mesh)
    assert ("all_gather" in program.mlir_module()) == (mesh is not None)
