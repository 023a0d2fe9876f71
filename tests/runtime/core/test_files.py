"""Temporary files: those of a killed process are cleared, and those of a live one never are."""

import os
import subprocess
import sys

import pytest

from usct_edge.runtime.core import files

WRITER = """
import pathlib, sys
from usct_edge.runtime.core.files import atomic_open, atomic_path
with atomic_open(pathlib.Path("a.pt")), atomic_path(pathlib.Path("b.onnx")) as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_temporary_files_are_cleared_only_once_their_writer_is_killed(cli, tmp_path):
    users = {".notes.partial", f".{'a' * 32}.json"}
    for name in users:
        (tmp_path / name).touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        files.clear_abandoned(tmp_path)
        assert len(list(tmp_path.iterdir())) == len(users) + 3
        writer.kill()
    cli("export", "tensorrt", "no.onnx", "--output", tmp_path / "b.plan", status=2)
    assert {path.name for path in tmp_path.iterdir()} == users


def test_a_writer_starts_again_if_its_file_is_cleared_before_it_is_locked(tmp_path, monkeypatch):
    def cleared_first(descriptor):
        monkeypatch.undo()
        files.clear_abandoned(tmp_path)
        assert os.fstat(descriptor).st_nlink == 0
        return files._lock(descriptor)

    monkeypatch.setattr(files, "_lock", cleared_first)
    files.atomic_write(tmp_path / "a", b"whole")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), files.atomic_open(tmp_path / "a"), files.atomic_path(tmp_path / "b.png") as path:
        path.touch()
        raise KeyError
    assert list(tmp_path.iterdir()) == []
