"""The JAX front end of `redist.redistribute`."""
