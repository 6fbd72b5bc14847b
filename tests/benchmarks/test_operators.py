from benchmarks import operators


def rows_of(capsys, *cases):
    operators.main(["--device", "cpu", "--rounds", "1", "--cases", *cases])
    lines = capsys.readouterr().out.splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_an_op_is_compared_only_if_pytorch_has_it(capsys):
    shared, own = rows_of(capsys, "index", "mesh_index_put")
    assert shared[0] == "index" and float(shared[1]) > 0 and float(shared[2]) > 0
    assert own[0] == "mesh_index_put" and float(own[1]) > 0 and own[2:] == ["", ""]


def test_a_failure_shows_in_its_row(capsys, monkeypatch):
    monkeypatch.setitem(operators.CASES, "index", lambda framework, device: 1 / 0)
    assert rows_of(capsys, "index")[0][1:3] == ["nan", "nan"]
