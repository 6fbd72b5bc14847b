"""Tensor: core's data with PyTorch's methods. Those that are ops come from `methods`."""

from __future__ import annotations

import builtins
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from minifw._tensor.methods import OpMethods
from minifw._tensor.printing import describe_tensor
from minifw.core import dtypes, host
from minifw.core.device import DeviceLike
from minifw.core.device import device as Device
from minifw.core.dtypes import Array
from minifw.core.layout import MemoryFormat, Size, check_dim, contiguous_format
from minifw.core.missing import missing_name
from minifw.core.state import Mode, interrupt_trace, state
from minifw.core.storage import PinnedStorage, Storage
from minifw.core.tape import Edge, Hook, Leaf, Record, RemovableHandle
from minifw.core.tensor_base import TensorBase, wrap
from minifw.ops import conversion, creation, gradients, sharing, views
from minifw.ops.elementwise import TensorLike


def _cast(element: dtypes.dtype) -> Callable[[Tensor], Tensor]:
    return lambda self: self.to(element)


class Tensor(OpMethods, TensorBase):
    """A strided array on a device, which can record its history."""

    __array_priority__ = 1000  # so that `numpy_scalar * tensor` comes to our __rmul__

    def __init__(self, *data: Any) -> None:
        """`Tensor([1, 2])` holds float32 values. `Tensor(2, 3)` is unwritten."""
        if len(data) == 1 and not isinstance(data[0], int | Size):
            self._become(creation.as_tensor(data[0], dtypes.float32))
        else:
            self._become(creation.empty(*data or (0,)))

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "__torch_function__") or hasattr(cls, "__torch_dispatch__"):
            raise TypeError(f"{cls.__name__}: minifw's ops never call a subclass's __torch_ hooks.")

    def _become(self, other: Tensor) -> None:
        self._storage, self._layout, self._offset = other._storage, other._layout, other._offset
        self._edge = self._leaf = self._base = self._base_edge = None

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            raise missing_name("Tensor", name, self.__dir__)

    # Layout

    @property
    def shape(self) -> Size:
        return Size(self._layout.shape)

    @property
    def ndim(self) -> builtins.int:
        return len(self._layout.shape)

    @property
    def dtype(self) -> dtypes.dtype:
        return self._layout.dtype

    @property
    def device(self) -> Device:
        return self._storage.backend.device

    @property
    def is_cuda(self) -> builtins.bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> builtins.bool:
        return self.device.type == "cpu"

    @property
    def is_meta(self) -> builtins.bool:
        return self.device.type == "meta"

    is_sparse = False  # optimizers ask

    def is_pinned(self) -> builtins.bool:
        return type(self._storage) is PinnedStorage

    def get_device(self) -> builtins.int:
        """The device's index, or -1 if it has none."""
        return -1 if self.device.index is None else self.device.index

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        if self.ndim < 2:
            raise RuntimeError(f"mT: expected a matrix or a batch of them, not shape {self.shape}.")
        return self.transpose(-2, -1)

    @property
    def real(self) -> Tensor:
        return views.real(self)

    @real.setter
    def real(self, values: TensorLike) -> None:
        self.real.copy_(values)

    @property
    def imag(self) -> Tensor:
        return views.imag(self)

    @imag.setter
    def imag(self, values: TensorLike) -> None:
        self.imag.copy_(values)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        return self.shape if dim is None else views.size_along("size", self, dim)[1]

    def stride(self, dim: builtins.int | None = None) -> Any:
        strides = self._layout.strides
        return strides if dim is None else strides[check_dim("stride", dim, self.ndim)]

    def storage_offset(self) -> builtins.int:
        if state.tracer is not None:
            state.tracer.pin(self._storage)
        return self._offset

    def data_ptr(self) -> builtins.int:
        interrupt_trace("it reads a tensor's address")
        return self._pointer

    def is_contiguous(self, *, memory_format: MemoryFormat = contiguous_format) -> builtins.bool:
        return self._layout.has_format("is_contiguous", memory_format)

    def is_floating_point(self) -> builtins.bool:
        return self._layout.dtype.is_floating_point

    def is_complex(self) -> builtins.bool:
        return self._layout.dtype.is_complex

    def dim(self) -> builtins.int:
        return self.ndim

    def numel(self) -> builtins.int:
        return self._layout.numel

    nelement = numel

    def element_size(self) -> builtins.int:
        return self._layout.dtype.itemsize

    @property
    def itemsize(self) -> builtins.int:
        return self.element_size()

    @property
    def nbytes(self) -> builtins.int:
        return self.numel() * self.element_size()

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._layout.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind())

    # History

    @property
    def requires_grad(self) -> builtins.bool:
        return self._current_edge() is not None

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can only be changed on a leaf. Use .detach() first.")
        if not self.dtype.is_differentiable:
            raise RuntimeError(
                f"only floating point and complex tensors can require grad, not {self.dtype}."
            )
        if self._borrows_leaf:  # the original must not be frozen behind its back
            self._leaf, self._borrows_leaf = None, False
        leaf = self._own_leaf()
        leaf.accumulates = wanted
        self._edge = (leaf, 0) if wanted else None
        self._base = self._base_edge = None

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Record | None:
        edge = self._current_edge()
        return None if edge is None or isinstance(edge[0], Leaf) else edge[0]

    @property
    def is_leaf(self) -> builtins.bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        return self._own_leaf().grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            given, own = ((x.shape, x.dtype, x.device) for x in (grad, self))
            if given != own:
                raise RuntimeError(
                    f"grad: cannot assign a gradient of {given} to a tensor of {own}."
                )
        self._own_leaf().grad = grad

    @property
    def data(self) -> Tensor:
        """The same elements with no history. Writes through it escape autograd's check."""
        alias = self._alias()
        alias._unwatched = True
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        if self.requires_grad and not values.dtype.is_differentiable:
            raise RuntimeError(f"a tensor that requires grad cannot hold {values.dtype} data.")
        self._storage, self._layout, self._offset = values._storage, values._layout, values._offset
        self._base = self._base_edge = None
        self._refit_leaf()

    def detach(self) -> Tensor:
        return self._alias() if self._is_watched else self.data

    def detach_(self) -> Self:
        """Forget this tensor's history."""
        if self._base is not None:
            raise RuntimeError("detach_: a view shares its base's history. Use .detach().")
        if self.is_leaf:
            return self.requires_grad_(False)
        self._set_history(None)
        return self

    def register_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook` with this tensor's gradient. What it returns replaces the gradient."""
        edge = self._current_edge()
        if edge is None:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require grad.")
        handle = RemovableHandle(*edge, hook)
        self._set_history(edge)  # a retained gradient is the one that the last hook leaves
        return handle

    def retain_grad(self) -> None:
        """Fill `.grad` in backward although this is not a leaf."""
        if "_retainer" in vars(self) or (self.is_leaf and self.requires_grad):
            return
        leaf = weakref.ref(self._own_leaf())

        def keep(grad: Tensor) -> None:
            if (kept := leaf()) is not None:
                kept.accumulate(grad)

        self._retainer = self.register_hook(keep)

    def _own_leaf(self) -> Leaf:
        if self._leaf is None:
            self._leaf = Leaf(self._layout)
        return self._leaf

    def _refit_leaf(self) -> None:
        """After a change of layout."""
        if self._leaf is not None and not self._borrows_leaf:
            self._leaf.layout = self._layout

    def _clear_grad(self, set_to_none: builtins.bool) -> None:
        if set_to_none:
            self.grad = None
        elif (grad := self.grad) is not None:
            self.grad = grad.detach().zero_() if grad.requires_grad else grad.zero_()

    def _set_history(self, edge: Edge | None) -> None:
        self._edge = edge
        if retainer := vars(self).pop("_retainer", None):
            retainer.remove()
            if edge is not None:
                self.retain_grad()

    def _edge_through(self, base: Tensor) -> Edge | None:
        with Mode(grad_enabled=True):
            self._set_history(views.as_view_of(base, self)._edge)
        return self._edge

    backward = gradients.backward_from

    # Values

    def item(self) -> Any:
        if self.numel() != 1:
            raise RuntimeError(f"a Tensor with {self.numel()} elements is not one number.")
        return host.to_array(self).item()

    def tolist(self) -> Any:
        return host.to_array(self).tolist()

    def numpy(self, *, force: builtins.bool = False) -> Array:
        """An array that shares this CPU tensor's memory."""
        if self.requires_grad and state.grad_enabled and not force:
            raise RuntimeError("numpy: the tensor requires grad. Use tensor.detach().numpy().")
        if self.device.type != "cpu" and not force:
            raise TypeError(f"numpy: the tensor is on {self.device}. Use tensor.cpu().numpy().")
        return host.to_array(self)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Array:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    __dlpack__, __dlpack_device__ = sharing.to_dlpack, sharing.dlpack_device
    __cuda_array_interface__ = property(sharing.cuda_array_interface)

    def __bool__(self) -> builtins.bool:
        if self.numel() != 1:
            raise RuntimeError(
                f"the truth of a Tensor with {self.numel()} elements is ambiguous. "
                "Use .any() or .all()."
            )
        return builtins.bool(self.item())

    def __int__(self) -> builtins.int:
        return builtins.int(self.item())

    def __float__(self) -> builtins.float:
        return builtins.float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> builtins.int:
        if self.dtype.is_differentiable or self.numel() != 1:
            raise TypeError("only integer tensors of a single element can be used as an index")
        return builtins.int(self.item())

    def __contains__(self, value: TensorLike) -> builtins.bool:
        return builtins.bool(self.eq(value).any())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:
        return describe_tensor(self)

    __hash__ = object.__hash__  # `==` compares elements, so identity must be asked for

    def __deepcopy__(self, memo: dict[builtins.int, Any]) -> Self:
        result = self._deep_copy_without_grad(memo)
        result.grad = copy.deepcopy(self.grad, memo)
        return result

    def _deep_copy_without_grad(self, memo: dict[builtins.int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("only leaves can be deep-copied. Use .detach().clone().")
        interrupt_trace("it deep-copies a tensor")
        source = self._storage
        if id(source) not in memo:  # tensors that share a storage still do
            backend = source.backend
            memo[id(source)] = Storage(backend, source.nbytes, *backend.allocate(source.nbytes))
            backend.copy(memo[id(source)].pointer, source.pointer, source.nbytes)
        result = object.__new__(type(self))
        result._become(wrap(memo[id(source)], self._layout, self._offset))
        result.requires_grad = self.requires_grad
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        values = np.array(host.to_array(self))
        return _unpickle, (type(self), values, str(self.device), self.requires_grad)

    # Conversion

    to = conversion.to
    clone = conversion.clone
    contiguous = conversion.contiguous
    pin_memory = conversion.pin_memory
    _copied_as = conversion.copied_as

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None, non_blocking: builtins.bool = False) -> Tensor:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def record_stream(self, stream: object) -> None:
        """Nothing to do: minifw keeps its work in one order across streams."""

    bool = _cast(dtypes.bool)
    byte = _cast(dtypes.uint8)
    short = _cast(dtypes.int16)
    int = _cast(dtypes.int32)
    long = _cast(dtypes.int64)
    half = _cast(dtypes.float16)
    bfloat16 = _cast(dtypes.bfloat16)
    float = _cast(dtypes.float32)
    double = _cast(dtypes.float64)
    cfloat = _cast(dtypes.complex64)
    cdouble = _cast(dtypes.complex128)


TensorBase._concrete = Tensor


def _unpickle(kind: type[Tensor], values: Array, device: str, requires_grad: bool) -> Tensor:
    result = object.__new__(kind)
    result._become(creation.tensor(values, device=device))
    return result.requires_grad_(requires_grad)
