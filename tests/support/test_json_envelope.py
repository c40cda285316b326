"""Atomic writing and reading of the JSON envelope."""

import codecs
import errno
import os
import stat

import pytest

from deap_nn.support.json_envelope import MODEL_VERSION, read_document, write_document, write_export


@pytest.mark.parametrize("byte_order_mark", [b"", codecs.BOM_UTF8])
def test_checkpoint_saved_by_editor_opens_and_blocks_export(byte_order_mark, tmp_path):
    file = tmp_path / "run.json"
    write_document(file, "checkpoint", {"name": "é"})
    file.write_bytes(byte_order_mark + file.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(ValueError, match=r"run\.json is a checkpoint"):
        write_export(file, b"code")
    assert read_document(file, "checkpoint") == {"name": "é"}


def test_failed_write_names_path_and_preserves_old_content(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = tmp_path / "model.py"
    write_export(file, b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"model\.py") as error_info:
        write_export(file, b"new")
    assert error_info.value.errno == errno.ENOSPC
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_read_document_returns_format_version_stored_in_file(tmp_path):
    write_document(file := tmp_path / "model.json", "model", {})
    assert read_document(file, "model").version == MODEL_VERSION
    file.write_text(file.read_text().replace(f'"version":{MODEL_VERSION}', '"version":1'))
    assert read_document(file, "model").version == 1


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_temporary_file_has_mode_of_replaced_file(mode, tmp_path, monkeypatch):
    write_export(file := tmp_path / "model.py", b"old")
    file.chmod(mode)
    modes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: modes.append(os.fstat(descriptor).st_mode))
    write_export(file, b"new")
    assert modes == [file.stat().st_mode] == [stat.S_IFREG | mode]
