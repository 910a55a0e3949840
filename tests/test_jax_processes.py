"""Two real JAX processes, over gloo on the loopback address."""

import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    logs, processes = [tmp_path / f"{number}.log" for number in range(2)], []
    try:
        for number, log in enumerate(logs):
            command = [sys.executable, HERE / "jax_process.py", str(port), str(number)]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        for process in processes:
            process.wait(timeout=120)
    finally:
        for process in processes:
            process.kill()
        print(*(log.read_text() for log in logs), sep="\n")
    assert [process.returncode for process in processes] == [0, 0]
    assert all("all exact" in log.read_text() for log in logs)
