"""`minifw run`, in real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    def started(source, *args, command=("-m", "minifw", "run"), path=()):
        (tmp_path / "my dir").mkdir(exist_ok=True)
        (tmp_path / "my dir/script.py").write_bytes(source.encode())
        inherited = os.environ.get("PYTHONPATH", str(ROOT))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([*path, str(ROOT), inherited])}
        return subprocess.run(
            [sys.executable, *command, "my dir/script.py", *args],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )

    return started


def test_a_script_starts_and_fails_as_under_python(run):
    source = (
        "\ufeffimport atexit, sys\r\n"
        "print(__name__, __file__, __spec__, sys.argv, sys.path[0], sorted(globals()))\r\n"
        "atexit.register(lambda: print(sys.modules['__main__'].fail.__name__))\r\n"
        "def fail(): raise KeyError('é')\r\n"
        "fail()\r\n"
    )
    ours, usual = run(source, "--help", "-m"), run(source, "--help", "-m", command=())
    assert (ours.returncode, ours.stderr) == (usual.returncode, usual.stderr)
    assert ours.stdout == usual.stdout and "KeyError" in ours.stderr


def test_torch_is_minifw_here_and_in_workers_but_not_in_other_programs(run):
    result = run("""
import torch.multiprocessing as multiprocessing, subprocess, sys
import torch, torch.nn.functional as F, torch.backends.cudnn as cudnn, torch.onnx
import torch._inductor.config as config
from torch.nn.parallel import DistributedDataParallel
from torch.distributed import init_process_group
from torch.nn.modules.linear import Linear

def owner(_):
    return type(F.relu(torch.ones(1))).__module__

if __name__ == "__main__":
    import minifw
    config.coordinate_descent_tuning = torch._dynamo.config.suppress_errors = True
    assert F is minifw.nn.functional and Linear is torch.nn.Linear is minifw.nn.Linear
    config.triton.unique_kernel_names = True
    assert (2, 4) < torch.__version__ >= "2.2" and F.__name__ == "minifw.nn.functional"
    for method in "fork", "spawn", "forkserver":
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.map(owner, [0]))
    program = "import importlib.util as u; print('torch' not in u.find_spec('torch').origin)"
    print(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout)
    sys.exit(3)
""")
    assert result.stdout.split() == ["minifw._tensor"] * 3 + ["False"], result.stderr
    assert result.returncode == 3


USES_TRANSFORMERS = """
import tokenizers, torch, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
ids = tokenizer(["b a", "b"], padding=True, return_tensors="pt").to("cpu").input_ids
assert isinstance(ids, torch.Tensor) and tokenizer.batch_decode(ids) == ["b a"] * 2
transformers.set_seed(3)
assert torch.initial_seed() == 3
transformers.GPT2LMHeadModel.from_pretrained("folder")
"""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (USES_TRANSFORMERS, "GPT2.from_pretrained"),
        ("from safetensors.torch import load_file", "torch.load"),
        ("import torch.utils.cpp_extension", "minifw.extension.Kernel"),
        ("import torchvision", "minifw.models.ResNet"),
        ("import compiled", "compiled (minifw, which stands in for PyTorch, lacks torch._C.)"),
    ],
)
def test_a_library_that_needs_pytorch_stops_with_one_sentence(source, words, run, tmp_path):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    for name in ("torchvision", "compiled"):
        (installed / f"{name}.py").write_text("import torch._C")
    result = run(source, path=[str(installed)])
    (sentence,) = (line for line in result.stderr.splitlines() if "transformers]" not in line)
    assert result.returncode == 1 and words in sentence and "needs the real PyTorch, so" in sentence


def test_one_call_does_the_same_in_a_notebook(run):
    source = (
        "import minifw; minifw.as_torch(); minifw.as_torch(); from torch import *; print(Tensor)"
    )
    assert "minifw" in run(source, command=()).stdout


def test_it_is_too_late_once_pytorch_is_imported():
    import torch

    import minifw

    with pytest.raises(RuntimeError, match="imported already"):
        minifw.as_torch()
    assert sys.modules["torch"] is torch


def test_a_module_runs_and_saves_for_pytorch(run, tmp_path):
    import torch

    (tmp_path / "lightning.py").write_text(
        "import sys, torch\ntorch.save([sys.argv[1:], __name__, torch.__version__], 'checkpoint')"
    )
    result = run("", command=("-m", "minifw", "run", "-m", "lightning"))
    assert result.returncode == 0, result.stderr
    assert torch.load(tmp_path / "checkpoint") == [
        ["my dir/script.py"],
        "__main__",
        "2.13.0+minifw",
    ]
