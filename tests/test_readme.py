import re
from pathlib import Path


def test_the_readmes_program_learns_in_one_trace():
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    names = {"__name__": "readme"}
    exec(program, names)
    assert names["loss"].item() < 0.7  # guessing gives 1.39
    assert "1 traces, 0 eager calls" in names["step"].explain()
