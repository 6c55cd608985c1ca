"""Includes point only downwards, and no vendor's header or host pointer appears above the kernels."""

import re

import pytest
from conftest import ROOT

MAY_INCLUDE = {
    "bench": {"patterns", "reference", "model", "kernels", "runtime"},
    "patterns": {"model", "kernels", "runtime"},
    "reference": {"model", "kernels", "runtime"},
    "model": {"kernels", "runtime"},
    "kernels": {"runtime"},
    "runtime": set(),
}
BACKEND_DETAIL = re.compile(
    r'#\s*include\s*[<"](cuda|cublas|cudnn|nccl|nvtx|cblas|mpi\.h|runtime/mpi_|(runtime|kernels)/(cpu|cuda)/)|#\s*if|\.data<'
)


def sources(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert paths
    return paths


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_point_downwards(folder):
    for path in sources(folder):
        included = set(re.findall(r'#include "([^/"]+)', path.read_text()))
        assert included <= MAY_INCLUDE[folder] | {folder}, path


@pytest.mark.parametrize("folder", ["bench", "patterns", "reference", "model"])
def test_upper_layers_cannot_tell_backends_apart(folder):
    for path in sources(folder):
        assert not BACKEND_DETAIL.search(path.read_text()), path
