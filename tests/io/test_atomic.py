import errno
import subprocess
import sys

import pytest

from jsparse.atomic import atomic_folder, atomic_write


def test_the_old_content_stays_until_the_block_ends_and_links_are_kept(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "link").symlink_to("a")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
        file.flush()
        assert (tmp_path / "a").read_text() == "old"
    assert (tmp_path / "a").read_text() == "new"
    assert (tmp_path / "link").is_symlink()


def test_a_full_disk_names_the_file_and_leaves_only_the_old_one(tmp_path):
    (tmp_path / "weights").write_text("old")
    with pytest.raises(OSError, match=r"No space.*weights"), atomic_write(tmp_path / "weights") as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"weights": "old"}


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="is a folder"), atomic_write(tmp_path):
        pass


def test_the_next_write_removes_what_a_killed_one_left_and_nothing_of_a_live_one(tmp_path):
    code = "from jsparse.atomic import *\nwith atomic_write(__import__('sys').argv[1]): os.kill(os.getpid(), 9)"
    (tmp_path / ".mine.partial").touch()
    with atomic_folder(tmp_path / "live") as live:
        (live / "a").write_text("whole")
        before = set(tmp_path.iterdir())
        assert subprocess.run([sys.executable, "-c", code, tmp_path / "killed"]).returncode == -9
        assert set(tmp_path.iterdir()) > before
        (tmp_path / f".{'0a' * 16}.partial").write_text("as the first release left it")
        with atomic_write(tmp_path / "next"):
            assert len(list(tmp_path.glob(".*.partial"))) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "live", "next"]
    assert (tmp_path / "live" / "a").read_text() == "whole"


def test_a_full_disk_within_a_folder_names_the_folder(tmp_path):
    with pytest.raises(OSError) as error, atomic_folder(tmp_path / "hf") as folder, atomic_write(folder / "0"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert error.value.filename == str(tmp_path / "hf") and not list(tmp_path.iterdir())
