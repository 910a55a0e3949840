"""The JAX examples, run small. Each checks its own result against one device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_fft():
    assert "complex64[16,16@rows,16@cols]: equal to numpy" in run("fft_jax.py", "--size", "16")


@pytest.mark.network
def test_gpt2():
    assert "28 arrays moved exactly" in run("gpt2_fsdp_to_tp.py", "--layers", "2")
