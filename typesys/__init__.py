"""Meshes, layouts, steps and plans: the types, their rules and their index maps.

Nothing here searches or runs. The names that `redist` re-exports are public; the rest is internal.
"""

from redist.typesys.chunks import Schedule
from redist.typesys.cuts import Cut
from redist.typesys.errors import RedistError
from redist.typesys.factors import Factor
from redist.typesys.layout import Layout
from redist.typesys.mesh import Mesh
from redist.typesys.plan import Plan
from redist.typesys.steps import Step

__all__ = ["Cut", "Factor", "Layout", "Mesh", "Plan", "RedistError", "Schedule", "Step"]
