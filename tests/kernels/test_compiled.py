"""What the compiler makes of the kernels, which needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from bench.kernels import GEMMA

# The most shared memory that one program may have, from NVIDIA's table of compute capabilities.
# sm_86 stands for the small GPUs, which take the default tiles.
SHARED_BYTES = {86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TENSOR_MEMORY_COLUMNS = 512
TENSOR_CORES = {86: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
FUNCTIONS = {"_add_norm", "_norm_rope", "_gated", "_attention", "_pool", "_project"}
FUNCTIONS |= {"_route", "_grouped", "_combine"}

# Triton would compile again for an integer that is 1 or a multiple of 16, unless told not to.
SIZES = [999, 1, 15_000, 65_536]
MODELS = [*GEMMA, "smollm2-135m"]  # the last for head dim 64, odd head counts and no Q or K norm
JOBS = [(architecture, "bfloat16", shape) for architecture in (90, 100) for shape in MODELS]
JOBS += [(86, dtype, "gemma-4-26b-a4b") for dtype in ("bfloat16", "float32")]


def compile_all():
    root = Path(__file__).parents[2]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root / "tests"), str(root), *sys.path])
    jobs = json.dumps([(*job, SIZES) for job in JOBS])
    command = [sys.executable, "-m", "support.cross_compile", jobs]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def faults(kernel):
    architecture, function = kernel["architecture"], kernel["function"]
    multiplies = function in ("_attention", "_grouped") and kernel["dtype"] == "bfloat16"
    checks = {
        "too much shared memory": kernel["shared"] > SHARED_BYTES[architecture],
        "too much tensor memory": kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS,
        "spills registers": kernel["stack"] > 0,
        "not on tensor cores": multiplies and kernel["products"] != [TENSOR_CORES[architecture]],
        "float32 on tensor cores, so TF32": not multiplies and kernel["products"],
        "matrix instructions wait for each other": kernel["serialised"],
        "does not prefetch": multiplies and not kernel["prefetches"],
        "no 16-byte loads": not kernel["wide_loads"],
        "has atomics": kernel["atomics"],
        "compiled again for another pack size": kernel["tokens"] != SIZES[0],
    }
    return [f"{fault}: {kernel}" for fault, found in checks.items() if found]


def test_compiled_kernels_suit_the_hardware():
    """One test, so that parallel test workers do not each compile everything."""
    kernels = compile_all()
    for architecture in SHARED_BYTES:
        assert {k["function"] for k in kernels if k["architecture"] == architecture} == FUNCTIONS
    assert [fault for kernel in kernels for fault in faults(kernel)] == []
