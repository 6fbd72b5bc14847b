"""Every Python block of the README and the manual runs, and the manual builds."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def blocks_of(page):
    """Each with whether it downloads."""
    return re.findall(r"(<!-- download -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)


def programs():
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        blocks = blocks_of(page)
        if offline := [code for downloads, code in blocks if not downloads]:
            yield pytest.param(offline, id=page.stem)
        if len(offline) < len(blocks):
            everything = [code for _, code in blocks]
            yield pytest.param(everything, id=f"{page.stem}-whole", marks=pytest.mark.download)


@pytest.mark.filterwarnings("error:minifw.compile")
@pytest.mark.parametrize("blocks", list(programs()))
def test_a_pages_code_runs(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(blocks)
    if "as_torch" in program or "init_process_group" in program:  # both change a process for good
        subprocess.run([sys.executable, "-c", program], check=True)
    else:
        exec(program, {"__name__": "page"})


def test_the_readmes_program_learns_in_one_trace():
    names = {"__name__": "readme"}
    exec(blocks_of(ROOT / "README.md")[0][1], names)
    assert names["loss"].item() < 0.7  # guessing gives 1.39
    assert "1 traces, 0 eager calls" in names["step"].explain()


def test_the_manual_builds_with_its_api_reference(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reference = "".join(page.read_text() for page in tmp_path.glob("api/**/index.html"))
    for name in ("compile", "Tensor.softmax", "nn.Linear", "optim.Muon", "extension.Kernel"):
        assert f'id="minifw.{name}"' in reference
