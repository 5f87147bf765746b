import errno

import pytest

from jsparse.atomic import atomic_write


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
