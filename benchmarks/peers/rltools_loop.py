"""Six RLtools PPO clients under FedAvg, on its compiled Pendulum. Needs g++.

Usage: rltools_loop.py ROUNDS [COPIES]. Takes turns as timing.py describes. A client's 2,048 steps
are shared among COPIES pendulums. The first launch for each COPIES builds rltools_loop.cpp.
"""

import hashlib
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
# RLtools' own flags. Without a BLAS, it is about ten times slower.
FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffast-math"]
SCIPYS_BLAS = ["-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS", "-Dcblas_sgemm=scipy_cblas_sgemm"]


def build(copies):
    """The program's path, in this Python's environment."""
    rltools = distribution("rltools")
    headers = rltools.locate_file("rltools/external/rl_tools/include")
    (blas,) = distribution("scipy").locate_file("scipy.libs").glob("libscipy_openblas*.so")
    options = [*FLAGS, *SCIPYS_BLAS, f"-DCOPIES={copies}", f"-I{headers}"]
    options += [str(blas), f"-Wl,-rpath,{blas.parent}"]

    # What "native" means is part of the recipe, because an environment can outlive its CPU.
    target = subprocess.check_output(["g++", "-march=native", "-Q", "--help=target"])
    recipe = repr([SOURCE.read_text(), rltools.version, options, target])
    program = Path(sys.prefix, f"bin/rltools-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}")
    if not program.exists():
        partial = program.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", SOURCE, *options, "-o", partial], check=True)
        partial.replace(program)
    return program


def main(rounds, copies=1):
    program = build(copies)
    os.execve(program, [program, str(rounds)], os.environ | {"OPENBLAS_NUM_THREADS": "1"})


main(*map(int, sys.argv[1:]))
