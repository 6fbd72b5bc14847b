"""PyTorch on the CPU as the judge: moving values between the two, and what counts as equal."""

import ml_dtypes
import numpy as np
import torch

import minifw

torch.set_num_threads(1)

# Allowed error, in units of the type's epsilon. Half types round once or twice from float32
# arithmetic. The wide types round at every step.
ROUNDINGS = {"float16": 4, "bfloat16": 4, "float32": 32, "float64": 64}
ROUNDINGS |= {"complex64": ROUNDINGS["float32"], "complex128": ROUNDINGS["float64"]}


def dtype_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def tolerance(name):
    """Relative, and also absolute for values below one. Integers must be exact."""
    if name not in ROUNDINGS:
        return 0
    return ROUNDINGS[name] * float(ml_dtypes.finfo(numpy_type(name)).eps)


def make(library, array, device="cpu", requires_grad=False):
    """A copy of a NumPy array as a tensor of either library. PyTorch stays on the CPU."""
    array = np.array(array)
    if library is minifw:
        tensor = minifw.tensor(array, device=device)
    elif array.dtype == ml_dtypes.bfloat16:
        tensor = torch.tensor(array.astype(np.float32)).bfloat16()
    else:
        tensor = torch.tensor(array)
    return tensor.requires_grad_(requires_grad)


def values(tensor):
    """A NumPy copy of either library's tensor."""
    if isinstance(tensor, minifw.Tensor):
        return np.array(tensor.numpy(force=True))
    if tensor.dtype is torch.bfloat16:
        return values(tensor.float()).astype(ml_dtypes.bfloat16)
    return np.array(tensor.detach().resolve_conj().resolve_neg().numpy())


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(numpy_type(dtype))


def assert_close(actual, expected, *, precision=None, exact=False):
    """Equal in shape, dtype and values. `precision` names a coarser type met on the way."""
    __tracebackhide__ = True
    found, wanted = ((tuple(x.shape), dtype_name(x)) for x in (actual, expected))
    assert found == wanted, f"got {found}, but expected {wanted}"
    allowed = 0 if exact else tolerance(found[1])
    wide = np.complex128 if "complex" in found[1] else np.float64
    if not allowed:
        wide = wide if found[1] in ROUNDINGS else found[1]
        np.testing.assert_array_equal(values(actual).astype(wide), values(expected).astype(wide))
        return
    allowed = max(allowed, tolerance(precision))
    arrays = (values(x).astype(wide) for x in (actual, expected))
    np.testing.assert_allclose(*arrays, rtol=allowed, atol=allowed)


def assert_same_as_torch(scenario, device, **closeness):
    """`scenario(library, device)` returns tensors or plain values, which must agree."""
    __tracebackhide__ = True
    pairs = zip(scenario(minifw, device), scenario(torch, "cpu"), strict=True)
    for position, (actual, expected) in enumerate(pairs):
        try:
            if isinstance(expected, torch.Tensor):
                assert_close(actual, expected, **closeness)
            else:
                assert actual == expected, f"got {actual!r}, but expected {expected!r}"
        except AssertionError as failure:
            failure.add_note(f"in result {position}")
            raise
