"""Trials move a whole batch to the device, and torch wants a sequence's lengths on the CPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from autoprec.core.user_code import calling_line
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Patches


def accept_lengths_anywhere(patches: Patches, notes: dict[str, str]) -> None:
    def lenient(pack: Callable[..., Any]) -> Callable[..., Any]:
        def with_cpu_lengths(values: Tensor, lengths: Tensor, batch_first: bool) -> Any:
            if not lengths.is_cpu:
                notes["lengths"] = (
                    f"Trials moved the lengths at {calling_line()} back to the CPU. If your loop "
                    "moves the whole batch too, add .cpu() there."
                )
            return pack(values, lengths.cpu(), batch_first)

        return with_cpu_lengths

    patches.wrap(targets.PACK_SEQUENCE, lenient)
