"""Trials move a whole batch to the device, and torch wants a sequence's lengths on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoprec.core.user_code import calling_line


def accept_lengths_anywhere(wrap: Callable[..., None], notes: dict[str, str]) -> None:
    """`wrap` replaces a function, as `Patches.wrap` does."""

    def lenient(pack: Callable[..., Any]) -> Callable[..., Any]:
        def with_cpu_lengths(values: Tensor, lengths: Tensor, batch_first: bool) -> Any:
            if not lengths.is_cpu:
                notes["lengths"] = (
                    f"Trials moved the lengths at {calling_line()} back to the CPU. If your loop "
                    "moves the whole batch too, add .cpu() there."
                )
            return pack(values, lengths.cpu(), batch_first)

        return with_cpu_lengths

    wrap(torch._VF, "_pack_padded_sequence", lenient)
