"""Replacing a file keeps its permissions, and drafts do not outlive their writers."""

import os
import stat
import subprocess
import sys

import pytest

from jaxrl_offline.data.io.saving import appearing_whole
from jaxrl_offline.runs.folder import RunFolder

# Loads the module alone, as the package would import JAX.
WRITER = """
import pathlib, sys, types
package = sys.modules["jaxrl_offline"] = types.ModuleType("jaxrl_offline")
package.__path__ = [sys.argv[2]]
from jaxrl_offline.data.io.saving import appearing_whole
with appearing_whole(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("slow")
    print(flush=True)
    input()
"""


def write(path):
    with appearing_whole(path) as draft:
        draft.write_text("new")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(mode, tmp_path):
    (path := tmp_path / "actions.csv").write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    with appearing_whole(path) as draft:
        draft.write_text("new")
        assert mode_of(tmp_path / draft.relative_to(tmp_path).parts[0]) == 0o700
    assert (path.read_text(), mode_of(path), path.stat().st_mtime > 0) == ("new", mode, True)

    RunFolder(tmp_path).write_json(path.name, 1)
    assert (path.read_text(), mode_of(path), list(tmp_path.iterdir())) == ("1\n", mode, [path])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any owner")
def test_a_replaced_file_keeps_its_group_or_else_loses_the_groups_rights(tmp_path, monkeypatch):
    (path := tmp_path / "actions.csv").touch()
    path.chmod(0o640)
    os.chown(path, 123, 456)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (123, 456, 0o640)

    def refused(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refused)
    write(path)
    assert mode_of(path) == 0o600


def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    def writer(name):
        line = [sys.executable, "-c", WRITER, tmp_path / name, sys.modules["jaxrl_offline"].__path__[0]]
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline()
        return process

    (tmp_path / ".draft-proposal").mkdir()
    with writer("live") as live, writer("killed") as killed:
        killed.kill()
        killed.wait()
        write(tmp_path / "next")
        assert [path.name for path in tmp_path.glob(".draft-*/draft/*")] == ["live"]
        live.communicate(b"\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".draft-proposal", "live", "next"]


def test_another_machines_draft_is_removed_only_after_a_day_without_change(tmp_path):
    (folder := tmp_path / ".draft-jaxrl-offline-abc").mkdir()
    (marker := folder / "locked-on-another-machine").touch()
    os.utime(folder, (0, 0))
    write(tmp_path / "first")
    assert folder.exists()
    os.utime(marker, (0, 0))
    write(tmp_path / "second")
    assert not folder.exists()
