"""Checks of a tensor's values that do not wait for the device, and so can be traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core.bad_indices import bad_index_message
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.op import Op

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def check_all(holds: Array, blamed: str, width: int = 1) -> None:
    """A reference's side of a kernel's `blame`."""
    if not holds.all():
        raise RuntimeError(bad_index_message(blamed, int(np.argmin(holds)) // width, 0))


class Require(Op):
    checks_indices = True

    def infer(self, x: Layout, holds: Layout, *, blamed: str, width: int) -> Layout:
        return Layout.dense(x.dtype, x.shape)

    def reference(self, x: Array, holds: Array, *, blamed: str, width: int) -> Any:
        check_all(holds, blamed, width)
        return x


REQUIRE = Require()


def required(x: Tensor, holds: Tensor, blamed: str, width: int = 1) -> Tensor:
    """`x`, or an error unless all of `holds`, which has its shape, is true.

    The error counts places in rows of `width`.
    Go on with the result: a compiled step drops a check that nothing uses.
    """
    return REQUIRE(x.contiguous(), holds.contiguous(), blamed=blamed, width=width)
