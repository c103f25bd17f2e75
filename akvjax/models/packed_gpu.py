"""A decoder whose experts run in the GPU kernel, which widens packed weights in its registers."""

from typing import Any, ClassVar

import jax
from flax import struct
from jaxtyping import Array, Float, Int

from akvjax.gpu import grouped
from akvjax.gpu.fragments import FORMATS, UNIT, Format, to_words
from akvjax.models.experts import Stack
from akvjax.models.loader import as_it_is


class WordStack(Stack):
    """A `Stack` whose weights are in the kernel's layout. It has no gradient."""

    form: Format = struct.field(pytree_node=False)

    alignment: ClassVar[int] = grouped.ALIGNMENT
    heights: ClassVar[tuple[int, ...]] = grouped.HEIGHTS

    def product(self, x: Float[Array, "_ input"], tiles: Int[Array, "tile 3"], height: int) -> Float[Array, "_ output"]:
        return grouped.product(x.astype(self.dtype), tiles, self.weight, self.scales, self.form, height)


def pack(part: Any, device: Any) -> Any:
    part = as_it_is(part, device)
    return _in_words(part) if isinstance(part, Stack) else part


@jax.jit
def _in_words(stack: Stack) -> WordStack:
    if jax.__version_info__ < (0, 11):
        raise ValueError("it needs jax 0.11 or later, and so Python 3.12")
    if stack.dtype == "float32":
        raise ValueError("it multiplies in 16 bits, and the model's dtype is float32")
    form, scales = FORMATS[stack.weight.dtype.name], stack.scales
    outputs, inputs = stack.weight.shape[1], stack.weight.shape[2] * (2 if form.bits == 4 else 1)
    if outputs % UNIT or inputs % UNIT:
        raise ValueError(f"it takes sizes in multiples of {UNIT}, not {outputs} × {inputs}")
    if scales is not None and form.bits == 4:
        scales = grouped.lay_out_scales(scales)
    return WordStack(to_words(stack.weight), scales, stack.bias, stack.dtype if scales is None else "bfloat16", form)
