import functools
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support.paths import BUILD, LIBEXEC

MODULE = LIBEXEC / "stoker-cuda.so"
TILE_KERNEL = BUILD / "kernels/cuda/gemm/grouped_tile.cubin"
TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


@functools.cache
def machine_code(path):
    if not path.exists():
        pytest.skip(f"built without {path.name}")
    command = [TOOLS / "cuobjdump", "--dump-sass", path]
    environment = os.environ | {"NVDISASM_PATH": str(TOOLS)}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


def test_no_copy_has_its_descriptor_in_an_odd_register():
    """A descriptor takes an aligned pair of registers. ptxas 13.0 can get that wrong for a copy with a cache hint."""
    registers = {int(number) for number in re.findall(rb"LDGSTS[^;]*desc\[UR(\d+)\]", machine_code(MODULE))}
    assert registers
    assert not {register for register in registers if register % 2}


@pytest.mark.parametrize("path", [MODULE, TILE_KERNEL], ids=["module", "tile"])
def test_no_kernel_calls_into_the_driver(path):
    """Such calls are malloc and printf, for which a worker sets no memory aside. A compiler can add them unasked."""
    instructions = set(re.findall(rb"\b(?:CALL\.ABS|EXIT)\b", machine_code(path)))
    assert instructions == {b"EXIT"}
