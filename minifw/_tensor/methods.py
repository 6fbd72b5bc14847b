"""The functions in `minifw.ops`, as Tensor's operators and methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from minifw.core.tensor_base import TensorBase
from minifw.ops import (
    activations,
    arithmetic,
    arranging,
    choosing,
    comparison,
    counting,
    creation,
    distributions,
    gathering,
    indexing,
    joining,
    limits,
    linear,
    logical,
    random,
    reductions,
    reshaping,
    scans,
    selecting,
    sorting,
    tensor_types,
    unary,
    views,
    writes,
)
from minifw.ops import matmul as products
from minifw.ops import softmax as softmaxes
from minifw.ops.elementwise import TensorLike

if TYPE_CHECKING:
    from minifw._tensor import Tensor

_OPERANDS = TensorBase, int, float, complex, np.number, np.bool_


def _operator(
    function: Callable[[Any, Any], Tensor], *, reflected: bool = False
) -> Callable[[Tensor, Any], Tensor]:
    """An operator method, which leaves operands that it does not know to their own methods."""

    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if not isinstance(other, np.ndarray):
                return NotImplemented  # type: ignore[no-any-return]
            other = creation.tensor(other)
        return function(other, self) if reflected else function(self, other)

    return method


class OpMethods:
    __slots__ = ()

    # Operators

    __add__, __radd__ = _operator(arithmetic.ADD), _operator(arithmetic.ADD, reflected=True)
    __sub__, __rsub__ = _operator(arithmetic.SUB), _operator(arithmetic.SUB, reflected=True)
    __mul__, __rmul__ = _operator(arithmetic.MUL), _operator(arithmetic.MUL, reflected=True)
    __truediv__ = _operator(arithmetic.DIV)
    __rtruediv__ = _operator(arithmetic.DIV, reflected=True)
    __floordiv__ = _operator(arithmetic.FLOOR_DIVIDE)
    __rfloordiv__ = _operator(arithmetic.FLOOR_DIVIDE, reflected=True)
    __mod__ = _operator(arithmetic.REMAINDER)
    __rmod__ = _operator(arithmetic.REMAINDER, reflected=True)
    __pow__, __rpow__ = _operator(arithmetic.pow), _operator(arithmetic.pow, reflected=True)
    __and__ = __rand__ = _operator(comparison.BITWISE_AND)
    __or__ = __ror__ = _operator(comparison.BITWISE_OR)
    __xor__ = __rxor__ = _operator(comparison.BITWISE_XOR)
    __lshift__ = _operator(comparison.LEFT_SHIFT)
    __rlshift__ = _operator(comparison.LEFT_SHIFT, reflected=True)
    __rshift__ = _operator(comparison.RIGHT_SHIFT)
    __rrshift__ = _operator(comparison.RIGHT_SHIFT, reflected=True)
    __eq__ = _operator(comparison.EQ)  # type: ignore[assignment]
    __ne__ = _operator(comparison.NE)  # type: ignore[assignment]
    __lt__, __gt__ = _operator(comparison.LT), _operator(comparison.GT)
    __le__, __ge__ = _operator(comparison.LE), _operator(comparison.GE)
    __matmul__ = products.matmul
    __neg__ = unary.neg
    __abs__ = unary.abs
    __invert__ = comparison.bitwise_not
    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __iadd__ = writes.add_
    __isub__ = writes.sub_
    __imul__ = writes.mul_
    __itruediv__ = writes.div_
    __ifloordiv__ = writes.floor_divide_
    __imod__ = writes.remainder_
    __ipow__ = writes.pow_
    __iand__ = writes.bitwise_and_
    __ior__ = writes.bitwise_or_
    __ixor__ = writes.bitwise_xor_
    __ilshift__ = writes.bitwise_left_shift_
    __irshift__ = writes.bitwise_right_shift_

    def __pos__(self) -> Tensor:
        return cast("Tensor", self)

    def where(self: Any, condition: Tensor, other: TensorLike) -> Tensor:
        return comparison.where(condition, self, other)

    # Ops, by family

    as_strided = views.as_strided
    chunk = views.chunk
    diagonal = views.diagonal
    expand = views.expand
    expand_as = views.expand_as
    flatten = views.flatten
    movedim = views.movedim
    narrow = views.narrow
    permute = views.permute
    reshape = views.reshape
    reshape_as = views.reshape_as
    select = views.select
    split = views.split
    squeeze = views.squeeze
    swapaxes = views.swapaxes
    t = views.t
    transpose = views.transpose
    unbind = views.unbind
    unflatten = views.unflatten
    unfold = views.unfold
    unsqueeze = views.unsqueeze
    view = views.view
    view_as = views.view_as

    squeeze_ = reshaping.squeeze_
    t_ = reshaping.t_
    transpose_ = reshaping.transpose_
    unsqueeze_ = reshaping.unsqueeze_

    new_empty = creation.new_empty
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_zeros = creation.new_zeros

    new = tensor_types.new
    new_tensor = tensor_types.new_tensor
    type = tensor_types.type_

    add = arithmetic.add
    addcdiv = arithmetic.addcdiv
    addcmul = arithmetic.addcmul
    atan2 = arithmetic.atan2
    clamp = clip = arithmetic.clamp
    clamp_max = arithmetic.clamp_max
    clamp_min = arithmetic.clamp_min
    div = arithmetic.div
    floor_divide = arithmetic.floor_divide
    fmod = arithmetic.fmod
    lerp = arithmetic.lerp
    logaddexp = arithmetic.logaddexp
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    mul = arithmetic.mul
    pow = arithmetic.pow
    remainder = arithmetic.remainder
    square = arithmetic.square
    sub = arithmetic.sub

    abs = unary.abs
    acos = unary.acos
    angle = unary.angle
    asin = unary.asin
    ceil = unary.ceil
    conj = unary.conj
    cos = unary.cos
    erf = unary.erf
    erfc = unary.erfc
    erfinv = unary.erfinv
    exp = unary.exp
    expm1 = unary.expm1
    floor = unary.floor
    log = unary.log
    log1p = unary.log1p
    log2 = unary.log2
    log10 = unary.log10
    neg = unary.neg
    reciprocal = unary.reciprocal
    round = unary.round
    rsqrt = unary.rsqrt
    sigmoid = unary.sigmoid
    sign = unary.sign
    sin = unary.sin
    sqrt = unary.sqrt
    tanh = unary.tanh

    nan_to_num = limits.nan_to_num
    nan_to_num_ = limits.nan_to_num_

    relu = activations.relu
    relu_ = activations.relu_

    log_softmax = softmaxes.log_softmax
    softmax = softmaxes.softmax

    allclose = comparison.allclose
    bitwise_and = comparison.bitwise_and
    bitwise_left_shift = comparison.bitwise_left_shift
    bitwise_not = comparison.bitwise_not
    bitwise_or = comparison.bitwise_or
    bitwise_right_shift = comparison.bitwise_right_shift
    bitwise_xor = comparison.bitwise_xor
    eq = comparison.eq
    equal = comparison.equal
    ge = comparison.ge
    gt = comparison.gt
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    le = comparison.le
    lt = comparison.lt
    masked_fill = comparison.masked_fill
    ne = comparison.ne

    logical_and = logical.logical_and
    logical_and_ = logical.logical_and_
    logical_not = logical.logical_not
    logical_not_ = logical.logical_not_
    logical_or = logical.logical_or
    logical_or_ = logical.logical_or_
    logical_xor = logical.logical_xor
    logical_xor_ = logical.logical_xor_

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    norm = reductions.norm
    prod = reductions.prod
    std = reductions.std
    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    var = reductions.var

    addmm = linear.addmm
    baddbmm = linear.baddbmm
    bmm = products.bmm
    dot = products.dot
    matmul = products.matmul
    mm = products.mm
    outer = products.outer

    flip = joining.flip
    repeat = joining.repeat
    repeat_interleave = joining.repeat_interleave
    roll = joining.roll
    tril = joining.tril
    tril_ = joining.tril_
    triu = joining.triu
    triu_ = joining.triu_

    diag = arranging.diag
    rot90 = arranging.rot90
    tile = arranging.tile

    gather = gathering.gather
    index_select = gathering.index_select
    scatter = gathering.scatter
    scatter_ = gathering.scatter_
    scatter_add = gathering.scatter_add
    scatter_add_ = gathering.scatter_add_

    index_add = selecting.index_add
    index_add_ = selecting.index_add_
    index_copy = selecting.index_copy
    index_copy_ = selecting.index_copy_
    index_fill = selecting.index_fill
    index_fill_ = selecting.index_fill_
    index_put = indexing.index_put
    index_put_ = indexing.index_put_
    masked_select = selecting.masked_select
    take_along_dim = selecting.take_along_dim

    cumsum = scans.cumsum
    nonzero = scans.nonzero

    bincount = counting.bincount
    count_nonzero = counting.count_nonzero
    histogram = counting.histogram
    unique = counting.unique

    argsort = sorting.argsort
    kthvalue = sorting.kthvalue
    sort = sorting.sort
    topk = sorting.topk

    abs_ = writes.abs_
    add_ = writes.add_
    addcdiv_ = writes.addcdiv_
    addcmul_ = writes.addcmul_
    bitwise_left_shift_ = writes.bitwise_left_shift_
    bitwise_right_shift_ = writes.bitwise_right_shift_
    ceil_ = writes.ceil_
    clamp_ = clip_ = writes.clamp_
    clamp_max_ = writes.clamp_max_
    clamp_min_ = writes.clamp_min_
    copy_ = writes.copy_
    cos_ = writes.cos_
    div_ = writes.div_
    erfinv_ = writes.erfinv_
    exp_ = writes.exp_
    fill_ = writes.fill_
    floor_ = writes.floor_
    fmod_ = writes.fmod_
    lerp_ = writes.lerp_
    log1p_ = writes.log1p_
    log_ = writes.log_
    masked_fill_ = writes.masked_fill_
    mul_ = writes.mul_
    neg_ = writes.neg_
    pow_ = writes.pow_
    reciprocal_ = writes.reciprocal_
    round_ = writes.round_
    rsqrt_ = writes.rsqrt_
    sigmoid_ = writes.sigmoid_
    sign_ = writes.sign_
    sin_ = writes.sin_
    sqrt_ = writes.sqrt_
    square_ = writes.square_
    sub_ = writes.sub_
    tanh_ = writes.tanh_
    zero_ = writes.zero_

    bernoulli = distributions.bernoulli
    multinomial = choosing.multinomial
    normal_ = random.normal_
    uniform_ = random.uniform_
    bernoulli_ = distributions.bernoulli_
    exponential_ = distributions.exponential_
