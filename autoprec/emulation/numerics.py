"""The context in which the CPU computes as a CUDA GPU does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from autoprec.emulation.accumulation import accumulation_overrides
from autoprec.emulation.autocast import autocast_overrides
from autoprec.emulation.half_kernels import half_overrides
from autoprec.emulation.recurrent import half_rnn_overrides, tf32_rnn_overrides
from autoprec.emulation.spectral import spectral_overrides
from autoprec.emulation.tf32 import tf32_overrides
from autoprec.torch_compat.internals import without_fast_path
from autoprec.torch_compat.overrides import overriding


@contextmanager
def cuda_numerics(*, half: bool, tf32: bool) -> Iterator[None]:
    """Give CPU tensors CUDA's arithmetic, in every thread, until the context closes.

    `half` brings CUDA's autocast rules and its ways of summing. `tf32` says that the card has
    TF32; whether an op uses it is up to torch's own switches at the time of the call.
    """
    with ExitStack() as stack:
        if half:
            kernels = [
                *half_overrides(),
                *accumulation_overrides(),
                *half_rnn_overrides(),
                *spectral_overrides(),
            ]
            stack.enter_context(overriding([*autocast_overrides(), *kernels]))
            # CUDA's autocast turns this path off. On the CPU it would skip the kernels above.
            stack.enter_context(without_fast_path())
        if tf32:  # added last, so that it sees half operands before they are upcast
            stack.enter_context(overriding([*tf32_overrides(), *tf32_rnn_overrides()]))
        yield
