from benchmarks import parallel


def test_both_job_sizes_are_timed(capsys, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setattr(parallel, "MODES", ["compiled"])
    parallel.main(["--miniature", "--rounds", "1", "--steps", "1", "--frameworks", "minifw"])
    (row,) = capsys.readouterr().out.splitlines()[2:]
    _, _, mode, one, two, scaling, _ = map(str.strip, row.split("|"))
    assert mode == "compiled" and float(one) > 0 and float(two) > 0 and scaling.endswith("x")
