"""Compile the kernels for GPUs that are not here: `python -m support.cross_compile JOBS`.

The real launchers run on meta tensors against a stand-in driver, so Triton specialises each kernel
exactly as it would at a launch. Needs TRITON_INTERPRET unset. JOBS is a JSON list of
[architecture, dtype, shape name, [pack sizes]]; one JSON line is printed per compiled kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.kernels import real_shape
from feelscope.kernels.cases import branching_forest, cases
from feelscope.kernels.registry import load_kernels


def pretend(architecture):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,  # Triton keeps one cache per device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )


def compiled_by(case):
    """The kernels that the case's launcher would start."""
    found, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        found.append(run(kernel, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only
    try:
        case.run(load_kernels("triton"))
    finally:
        triton.JITFunction.run = run
    return found


def inspect(kernel, tool, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, *flags, file.name], text=True)


def describe(kernel):
    ptx, tools = kernel.asm["ptx"], triton.knobs.nvidia
    usage = inspect(kernel, tools.cuobjdump, "--dump-resource-usage")
    machine_code = inspect(kernel, tools.nvdisasm) if "wgmma" in ptx else ""
    return {
        "function": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),  # where spilled registers go
        "products": sorted(set(re.findall(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync", ptx))),
        # When ptxas gives up on overlapping Hopper's matrix instructions, it fences each one.
        "serialised": 0 < machine_code.count("HGMMA") <= machine_code.count("WARPGROUP.ARRIVE"),
        "prefetches": "cp.async" in ptx,
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(jobs):
    seen = set()
    for architecture, dtype, shape, sizes in jobs:
        pretend(architecture)
        for tokens in sizes:
            mask = branching_forest(tokens, torch.device("meta"))
            for case in cases(real_shape(shape), mask, getattr(torch, dtype)):
                for kernel in compiled_by(case):
                    if kernel.hash not in seen:
                        seen.add(kernel.hash)
                        job = {"architecture": architecture, "dtype": dtype, "shape": shape}
                        job |= {"tokens": tokens, "case": case.name}
                        print(json.dumps(job | describe(kernel)), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
