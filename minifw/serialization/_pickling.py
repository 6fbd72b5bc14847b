"""Writing the pickle that `torch.load` expects, without PyTorch."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes, host
from minifw.core.device import device
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Size
from minifw.core.state import interrupt_trace
from minifw.core.storage import Storage
from minifw.core.tensor_base import wrap
from minifw.nn.parameter import Parameter

PROTOCOL = 2  # the only one that PyTorch's default loader reads
STORAGE_CLASSES = {
    dtypes.bool: "BoolStorage",
    dtypes.uint8: "ByteStorage",
    dtypes.int8: "CharStorage",
    dtypes.int16: "ShortStorage",
    dtypes.int32: "IntStorage",
    dtypes.int64: "LongStorage",
    dtypes.float16: "HalfStorage",
    dtypes.bfloat16: "BFloat16Storage",
    dtypes.float32: "FloatStorage",
    dtypes.float64: "DoubleStorage",
    dtypes.complex64: "ComplexFloatStorage",
    dtypes.complex128: "ComplexDoubleStorage",
}


class _Name:
    """Stands for one of PyTorch's functions or classes."""

    def __init__(self, path: str) -> None:
        module, _, name = f"torch.{path}".rpartition(".")
        self.opcode = pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def __call__(self) -> None:
        """Never called, but a pickler checks that it could be."""


class _StorageId(tuple[Any, ...]):
    pass


class _Pickler(pickle._Pickler):  # the one written in Python, since it can write any name
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self._file = file
        self.keys: dict[tuple[Storage, dtypes.dtype], str] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, str) and type(obj).__module__.startswith("minifw."):
            obj = str(obj)  # such as `torch.__version__`, whose class no loader would allow
        name = _Name(obj.name) if isinstance(obj, dtypes.dtype) else obj
        if type(name) is _Name:
            self._file.write(name.opcode)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> Any:
        return tuple(obj) if type(obj) is _StorageId else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._tensor(obj)
        if isinstance(obj, Size):
            return _Name("Size"), (tuple(obj),)
        if isinstance(obj, device):
            return _Name("device"), (str(obj),)
        return NotImplemented

    def _tensor(self, tensor: Tensor) -> Any:
        attributes = {name: x for name, x in vars(tensor).items() if not name.startswith("_")}
        hooks: OrderedDict[int, Any] = OrderedDict()
        flags = tensor.requires_grad, hooks
        if isinstance(tensor, Parameter):
            name = "_utils._rebuild_parameter" + ("_with_state" if attributes else "")
            return _Name(name), (tensor.detach(), *flags, *([attributes] if attributes else []))
        storage, (element, shape, strides) = tensor._storage, tensor._layout
        key = self.keys.setdefault((storage, element), str(len(self.keys)))
        kind, count = _Name(STORAGE_CLASSES[element]), storage.nbytes // element.itemsize
        stored = _StorageId(("storage", kind, key, str(tensor.device), count))
        rebuild = _Name("_utils._rebuild_tensor_v2")
        arguments = stored, tensor._offset if tensor.numel() else 0, shape, strides, *flags
        if not attributes:
            return rebuild, arguments
        with_attributes = _Name("_tensor._rebuild_from_type_v2")
        return with_attributes, (rebuild, _Name("Tensor"), arguments, attributes)


def _bytes_of(storage: Storage, element: dtypes.dtype) -> Array:
    nbytes = storage.nbytes - storage.nbytes % element.itemsize
    return host.to_array(wrap(storage, Layout.dense(dtypes.uint8, (nbytes,))))


def dumps(obj: object) -> tuple[bytes, Iterator[Array]]:
    """The pickle, and its storages' bytes, which leave their devices one at a time."""
    interrupt_trace("it saves a file")
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(obj)
    return file.getvalue(), (_bytes_of(*key) for key in pickler.keys)
