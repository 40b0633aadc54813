"""Compiles kernels for a GPU that this machine need not have, and prints one JSON line for each.

    PYTHONPATH=tests python -m support.cross_compile 90 [attention ...]

The names are modules of `support.launches`. Their launches go through Triton's own code up to the
cubin, so each kernel is specialised just as it would be on that GPU.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from support import launches


def compile_launches(capability, names):
    """Returns the distinct kernels that the modules launch."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, kernels = JITFunction.run, {}

    def compile_only(self, *arguments, warmup, **options):
        assert "enable_fp_fusion" in options, f"{self} leaves it to Triton's default"
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    for name in names:
        importlib.import_module(f"{launches.__name__}.{name}").launch()
    return list(kernels.values())


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack,
    }


if __name__ == "__main__":
    every_name = [module.name for module in pkgutil.iter_modules(launches.__path__)]
    for kernel in compile_launches(int(sys.argv[1]), sys.argv[2:] or every_name):
        print(json.dumps(describe(kernel)))
