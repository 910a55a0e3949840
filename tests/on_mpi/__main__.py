"""`mpirun -n N python -m tests.on_mpi MODULE.FUNCTION...` runs those checks in turn."""

import importlib
import os
import sys
import time
import traceback

from mpi4py import MPI

for name in sys.argv[1:]:
    module, function = name.split(".")
    start = time.perf_counter()
    try:
        check = getattr(importlib.import_module(f"tests.on_mpi.{module}"), function)
        check(MPI.COMM_WORLD)
        outcome = f"passed {name} in {time.perf_counter() - start:.1f} s"
    except BaseException:
        print(f"{name} failed on rank {MPI.COMM_WORLD.rank}:\n{traceback.format_exc()}", flush=True)
        time.sleep(0.2)  # mpirun drops output that is still on its way
        MPI.COMM_WORLD.Abort(1)
        os._exit(1)  # MPICH can return from Abort, and the barrier below would then pass
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 0:
        print(outcome, flush=True)
