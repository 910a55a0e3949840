"""Start Python under a real mpirun, with a time-out. This process itself never initialises MPI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# Each library ignores the other's variables. They allow root and more ranks than cores, and make
# ranks that wait inside MPI give up the processor.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "",  # or a print is several writes, and the ranks' lines get mixed
}


def launcher():
    found = shutil.which("mpirun", path=str(Path(sys.executable).parent)) or shutil.which("mpirun")
    if found is None:
        raise RuntimeError("there is no mpirun; `pip install mpich` brings one")
    return found


def mpirun(ranks, *arguments, timeout=120, env=None):
    """Run `python *arguments` on `ranks` ranks. The result's `stdout` includes standard error."""
    command = [launcher(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | _SETTINGS | {"PYTHONPATH": path} | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this lets mpirun end its ranks
            output = process.communicate(timeout=30)[0] + f"\nmpirun timed out after {timeout} s"
            return subprocess.CompletedProcess(command, 124, output)
    return subprocess.CompletedProcess(command, process.returncode, output)
