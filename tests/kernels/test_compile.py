"""Every kernel compiles for Ampere and Hopper at real models' shapes, in bf16."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft._backends.torch import kernels

# What one block may have on a GeForce card (sm86 and sm89). An A100 or an H100 allows more.
SHARED_MEMORY_LIMIT = 99 * 1024
SPILL_LIMIT = 128  # Bytes for each thread. Q5_1's largest tile spills 72 on sm80.


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.long
def test_every_kernel_compiles_and_fits(capability):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", "support.cross_compile", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    compiled = [json.loads(line) for line in result.stdout.splitlines()]

    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {each["name"] for each in compiled} == set(re.findall(r"def (\w+_kernel)\(", source))
    assert [each for each in compiled if each["shared_bytes"] > SHARED_MEMORY_LIMIT] == []
    assert [each for each in compiled if each["spilled_bytes"] > SPILL_LIMIT] == []
