"""The files that Firedrake's VTKFile writes, read with Firedrake's own norm and written back."""

import numpy as np
import pytest
import pyvista as pv

from lightning_dlrom.spaces.paraview import write_vtu
from tests.mesh_files import read

pytestmark = pytest.mark.firedrake


@pytest.mark.parametrize(
    ("cell", "family", "degree"),
    [
        ("interval", "CG", 3),
        ("triangle", "CG", 3),
        ("triangle", "DG", 0),
        ("quadrilateral", "CG", 2),
        ("hexahedron", "CG", 2),
    ],
)
def test_a_series_has_firedrakes_norm_and_is_written_back_unchanged(cell, family, degree):
    import firedrake as fd

    if cell == "hexahedron":
        mesh = fd.UnitCubeMesh(2, 1, 1, hexahedral=True)
    elif cell == "interval":
        mesh = fd.IntervalMesh(5, 3)
    else:
        mesh = fd.UnitSquareMesh(3, 2, quadrilateral=cell == "quadrilateral")
    x, scale = fd.SpatialCoordinate(mesh), fd.Constant(1)
    p = fd.Function(fd.FunctionSpace(mesh, family, degree), name="p")
    u = fd.Function(fd.VectorFunctionSpace(mesh, family, degree), name="velocity")
    file, norms = fd.VTKFile("out.pvd"), []
    for step in range(3):
        scale.assign(1 + step)
        file.write(p.interpolate(fd.sin(scale * x[0] + 2 * x[1 % len(x)] + x[len(x) - 1])), u.interpolate(p * x))
        norms.append(np.hypot(fd.norm(p), fd.norm(u)))

    source = read("out.pvd", "p,velocity")
    assert source.space.norm(source.array) == pytest.approx(norms, rel=1e-7)
    true, written = pv.read("out/out_2.vtu"), pv.read(write_vtu("back.vtu", source.array[2], source.space)[0])
    for part in ("points", "cells", "celltypes"):
        assert np.array_equal(getattr(written, part), getattr(true, part))
    for name in ("p", "velocity"):
        assert np.array_equal(written[name], true[name])
