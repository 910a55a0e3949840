"""Pictures of which device holds which tile. `grids` decides what is shown; the rest draw it."""

from redist.typesys.pictures.grids import printable
from redist.typesys.pictures.svg import layout_svg, plan_svg
from redist.typesys.pictures.text import plan_text

__all__ = ["layout_svg", "plan_svg", "plan_text", "printable"]
