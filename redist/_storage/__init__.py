"""`redist.load` and `redist.save`: stored arrays as the sources and the targets of pieces."""
