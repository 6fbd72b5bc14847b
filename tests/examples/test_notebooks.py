"""Each notebook runs in a kernel of its own, and still says what it was saved saying."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


def gist(notebook):
    """Per output, its kinds, and its text if that is a verdict. Numbers may differ by machine."""
    outputs = [x for cell in notebook["cells"] for x in cell.get("outputs", ())]
    texts = ["".join(x.get("text") or x.get("data", {}).get("text/plain", "")) for x in outputs]
    verdicts = [word.strip("(,)") for text in texts for word in text.split()]
    kinds = [sorted(x["data"]) for x in outputs if "data" in x]
    return kinds, [word for word in verdicts if word in ("True", "False")]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=[path.stem for path in NOTEBOOKS])
def test_a_notebook_runs(path, tmp_path):
    import nbclient
    import nbformat

    saved = gist(json.loads(path.read_text()))
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path)
    assert gist(notebook) == saved
    assert any("image/png" in kinds for kinds in saved[0])
    assert '"stderr"' not in json.dumps(notebook)  # no warning
