"""Real JAX processes, over gloo on the loopback address."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("script", "count"),
    [
        ("jax_process.py", 2),
        ("jax_via.py", 2),
        ("jax_storage.py", 2),
        ("jax_agreement.py", 3),
        ("jax_survivors.py", 3),
    ],
)
def test_processes(script, count, port, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    logs, processes = [tmp_path / f"{number}.log" for number in range(count)], []
    try:
        for number, log in enumerate(logs):
            command = [sys.executable, HERE / script, str(port), str(number), tmp_path]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        for process in processes:
            process.wait(timeout=120)
    finally:
        for process in processes:
            process.kill()
        print(*(log.read_text() for log in logs), sep="\n")
    assert [process.returncode for process in processes] == [0] * count
    assert all("all exact" in log.read_text() for log in logs)
