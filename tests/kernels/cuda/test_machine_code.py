import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support.paths import LIBEXEC

MODULE = LIBEXEC / "stoker-cuda.so"
TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


@pytest.mark.skipif(not MODULE.exists(), reason="built without CUDA")
def test_no_copy_has_its_descriptor_in_an_odd_register():
    """A descriptor takes an aligned pair of registers. ptxas 13.0 can get that wrong for a copy with a cache hint."""
    command = [TOOLS / "cuobjdump", "--dump-sass", MODULE]
    code = subprocess.run(command, env=os.environ | {"NVDISASM_PATH": str(TOOLS)}, stdout=subprocess.PIPE, check=True)
    registers = {int(number) for number in re.findall(rb"LDGSTS[^;]*desc\[UR(\d+)\]", code.stdout)}
    assert registers
    assert not {register for register in registers if register % 2}
