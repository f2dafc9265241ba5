"""The settings of fp8-mixed."""

from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Literal

from packaging.version import Version
from pydantic import BeforeValidator

from autoprec.core.records import AnyCase, Record, listed
from autoprec.core.wording import counted

Scaling = Literal["tensorwise", "rowwise", "mxfp8", "rowwise_with_gw_hp"]
"""torchao's names, the fastest first."""

_OLDEST = {"torchao": (0, 18), "torch": (2, 11)}
INSTALL_TORCHAO = 'pip install "autoprec[fp8]"'


class Fp8(Record):
    """How torchao's float8 is used in the linear layers."""

    scaling: Annotated[Scaling, AnyCase] = "tensorwise"
    """One scale for each tensor, for each row, or for each block of 32 values. The last choice
    also computes the weight's gradient in bf16."""
    skip: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Modules that stay in bf16, by their names in `named_modules()`."""

    def __str__(self) -> str:
        if not self.skip:
            return f"{self.scaling} scaling"
        scaling = "" if self.scaling == "tensorwise" else f"{self.scaling}, "
        return scaling + counted(len(self.skip), "bf16 module")

    @property
    def alignment(self) -> int:
        """Every side of an fp8 matrix must be a multiple of this."""
        return 32 if self.scaling == "mxfp8" else 16


def has_torchao() -> bool:
    """One that is new enough, beside a torch that it can be imported with."""
    try:
        found = {name: Version(version(name)).release for name in _OLDEST}
    except PackageNotFoundError:
        return False
    return all(found[name] >= oldest for name, oldest in _OLDEST.items())
