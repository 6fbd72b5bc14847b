"""Choosing the device and the precision."""

from __future__ import annotations

import sys

import minifw
from minifw.cli._errors import UserError
from minifw.core.device import device as Device
from minifw.kernels.cuda.probe import probe


def choose_device(asked: str | None) -> Device:
    """The device asked for, or else the best one. A GPU that cannot be used is explained."""
    try:
        device = Device("cuda" if asked is None else asked)
    except RuntimeError:
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {asked!r}.") from None
    if device.type == "cpu":
        return Device("cpu")
    found = probe()
    if found.problem is None:
        if (device.index or 0) >= len(found.gpus):
            raise UserError(f"cannot use {device}: this machine has {len(found.gpus)} GPU(s).")
        return device
    reason = found.problem + (f"; run `{found.remedy}`" if found.remedy else "")
    if asked is not None:
        raise UserError(f"cannot use --device {asked}: {reason}.")
    if not found.absent:
        print(f"Not using the GPU: {reason}.", file=sys.stderr)
    return Device("cpu")


def uses_bfloat16(device: Device) -> bool:
    return device.type == "cuda" and minifw.cuda.get_device_capability(device) >= (8, 0)


def describe_device(device: Device) -> str:
    name = "the CPU" if device.type == "cpu" else f"the GPU ({minifw.cuda.get_device_name(device)})"
    return f"{name} in {'bfloat16' if uses_bfloat16(device) else 'float32'}"
