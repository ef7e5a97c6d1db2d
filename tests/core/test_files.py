import errno

import pytest

from fedrac.core.files import replacing, write_atomic


def test_a_failed_write_names_the_real_file_and_keeps_the_old_one(tmp_path):
    write_atomic(path := tmp_path / "report.html", "old")
    with pytest.raises(OSError, match="No space") as failure, replacing(path) as scratch:
        scratch.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert failure.value.filename == str(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_that_cannot_be_opened_is_named_without_its_scratch_copy(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone/report\.html'$"):
        write_atomic(tmp_path / "gone/report.html", "")
