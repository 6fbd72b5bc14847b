from benchmarks import memory


def test_every_shape_is_new_and_the_largest_comes_first():
    shapes = memory.changing_shapes(800)
    assert len(set(shapes)) == 800 and shapes[0] == max(shapes)


def test_both_runs_are_measured(capsys, monkeypatch):
    monkeypatch.setattr(memory, "WAYS", ["compiled step"])
    memory.main(["--device", "cpu", "--steps", "4", "--shapes", "2"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0].strip() for row in rows] == ["4 steps", "2 shapes"]
    assert all(10 < float(size) < 1000 for row in rows for size in row[3:])
