from unittest import mock

import pytest

from minifw.kernels.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_each_key_is_built_once_in_a_private_folder(folder):
    build = mock.Mock(side_effect=[b"one", b"two"])
    assert [cached("kind", key, build) for key in "abab"] == [b"one", b"two"] * 2
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached("kind", "key", lambda: b"old")
    (entry,) = (folder / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kind", "key", lambda: b"new") == b"new"
    assert cached("kind", "key", lambda: b"newer") == b"new"


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert cached("kind", "key", lambda: b"built") == b"built"
