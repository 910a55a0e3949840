"""`redist.Plan`."""

from abc import ABCMeta
from functools import cached_property
from typing import Any, cast

from redist import typesys
from redist.synthesis import search
from redist.typesys.custom.layout import End
from redist.typesys.text import jsonfile, planfile, printing, viafile
from redist.typesys.text.pictures import svg
from redist.typesys.via import plan as via


class Plan(typesys.Plan[End], metaclass=ABCMeta):
    """A way from one layout to another in which no tile exceeds the larger of the two.

    `redist.plan` and `redist.tune` make plans, and `print` explains one. All figures are for one
    device.
    """

    @cached_property
    def optimal(self) -> bool:
        """True only with a proof: the traffic meets the lower bound, or Z3 refutes any less."""
        return self.traffic_bytes == self.lower_bound_bytes or search.refute_cheaper(self)

    def to_json(self) -> str:
        """The plan as the text of a plan file."""
        return planfile.dumps(self)

    @classmethod
    def from_json(cls: "type[Plan[Any]]", text: str | bytes) -> "Plan[Any]":
        """Read a plan file, also one of a plan for `via=`. Every step is checked again."""
        file = jsonfile.loads(text, planfile.FORMAT)
        if file.value["version"] == viafile.VERSION and "steps" not in file.value:
            return cast("Plan[Any]", ViaPlan(*viafile.read(file, cls)))
        return cls(*planfile.read(file))

    def _repr_svg_(self) -> str:
        return svg.draw(printing.stages(self))

    def __str__(self) -> str:
        return printing.explain(self, self.optimal)


# It is a `redist.Plan` for users, and no `typesys.Plan`, which a back end would try to run.
@Plan.register
class ViaPlan(via.ViaPlan):
    """A plan for `via=`. Its `src` and `dst` are trees of layouts."""

    def to_json(self) -> str:
        """The plan as the text of a plan file. One with arithmetic is refused."""
        return viafile.dumps(self)

    def __str__(self) -> str:
        return printing.explain_via(self)
