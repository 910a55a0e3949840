"""The `redist` command. It needs no devices and never imports JAX."""

from redist._cli.usage import main

__all__ = ["main"]
