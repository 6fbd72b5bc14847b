"""A user's own kernel, and a package's own device."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minifw
from minifw import nn
from minifw.extension import Kernel

ROOT = Path(__file__).parents[2]
SOFTSIGN = runpy.run_path(ROOT / "examples/custom_op.py")["Softsign"].apply


def test_the_example_passes_gradcheck_on_a_strided_input(device):
    x = minifw.randn(3, 4, dtype=minifw.float64, device=device, requires_grad=True)
    assert minifw.allclose(SOFTSIGN(x.T), x.T / (1 + x.T.abs()))
    assert minifw.autograd.gradcheck(lambda x: SOFTSIGN(x.T), x)


@pytest.mark.parametrize("whole_step", [False, True])
def test_the_example_is_replayed(whole_step, device):
    layer = nn.Linear(4, 300).to(device)

    def forward(x):
        return SOFTSIGN(layer(x) * 2).sum()

    def step(x, forward=forward):
        return minifw.autograd.grad(forward(x), layer.weight)[0]

    compiled = minifw.compile(step if whole_step else forward, fullgraph=True)
    for _ in range(2):
        x = minifw.randn(5, 4, device=device)
        found = compiled(x) if whole_step else step(x, compiled)
        assert minifw.allclose(
            found, step(x, lambda x: (y := 2 * layer(x)).div(1 + y.abs()).sum()), atol=1e-5
        )
    assert "1 traces, 0 eager calls" in compiled.explain() and "softsign" in compiled.explain()


def test_shapes_numbers_several_outputs_and_zeroing(device):
    row = """// a comment, and a second line
        for (int64 c = 0; c < x_shape[1]; ++c) {
          sums[r] += twice(widen(x[r * x_shape[1] + c])) * scale;
          counts[r] += widen(x[r * x_shape[1] + c]) > least;
        }"""
    kernel = Kernel(
        "rows",
        "x scale least",
        "sums counts",
        header="INLINE float twice(float x) { return 2 * x; }",
        cuda=f"const int r = blockIdx.x; {row}",
        c=f"for (int r = 0; r < sums_numel; ++r) {row}",
    )
    x = minifw.arange(6, device=device).view(2, 3).bfloat16()
    like = minifw.empty(2), minifw.empty(2, dtype=minifw.int32)
    for call in (kernel, minifw.compile(kernel, fullgraph=True)) * 2:
        sums, counts = call(x, 0.25, 1, like=like, zeroed=True, block=1)
        assert (sums.tolist(), counts.tolist(), counts.dtype) == ([1.5, 6], [1, 3], minifw.int32)


def test_mistakes_get_clear_errors():
    x, only_cuda = minifw.ones(2), Kernel("mine", "x", "y", cuda="")
    with pytest.raises(NotImplementedError, match="mine is not implemented on cpu"):
        only_cuda(x)
    with pytest.raises(TypeError, match="expected the inputs"):
        only_cuda(x, x)
    with pytest.raises(RuntimeError, match=r"autograd\.Function"):
        only_cuda(x.clone().requires_grad_())
    with pytest.raises(ValueError, match="distinct C names"):
        Kernel("mine", "x, y", "z")
    with pytest.raises(RuntimeError, match=r"body:2:.*unknown"):
        Kernel("mine", "x", "y", c="y[0] = expf(x[0]);\ny[1] = unknown;")(x)


USES_THE_DEVICE = """
import minifw, pytest
from minifw import nn

x = minifw.randn(16, 16)
on_device = x.to("tf32")
assert on_device.device == minifw.device("tf32:0")
assert 1e-5 < ((on_device @ on_device).cpu() - x @ x).abs().max() < 1e-1

model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 16)).to("tf32")
optimizer = minifw.optim.AdamW(model.parameters(), lr=0.02)

@minifw.compile(fullgraph=True)
def step():
    optimizer.zero_grad()
    loss = (model(on_device) - on_device).square().mean()
    loss.backward()
    optimizer.step()
    return loss

losses = [step().item() for _ in range(30)]
assert losses[-1] < losses[0] / 10

import minifw_tf32
minifw_tf32.Tf32Backend.runs_references = False
with pytest.raises(NotImplementedError, match="exp is not implemented on tf32:0"):
    on_device.exp()
"""


def test_an_installed_package_adds_a_device(tmp_path):
    offline = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    source = shutil.copytree(ROOT / "examples/tf32_device", tmp_path / "source")
    install = ["-m", "pip", "install", *offline, "--target", tmp_path, source]
    subprocess.run([sys.executable, *install], check=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    subprocess.run([sys.executable, "-c", USES_THE_DEVICE], env=environment, check=True)
    with pytest.raises(RuntimeError, match="expected one of cpu, cuda, meta"):
        minifw.device("tf32")
