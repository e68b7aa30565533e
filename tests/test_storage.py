import errno
import os

import pytest

from distnn import storage


def write(location, content):
    with storage.write_atomically(location) as file:
        file.write(content)


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        yield "{}:{}".format(*server.get_host_and_port())
        server.stop()


@pytest.fixture(params=["path", "file:///", "file:/", "s3", "s3a"])
def folder(request, tmp_path):
    if request.param == "path":
        return tmp_path / "a b"
    if request.param.startswith("file"):
        return f"{request.param}{str(tmp_path)[1:]}/a b"
    endpoint = request.getfixturevalue("s3_server")
    options = f"scheme=http&endpoint_override={endpoint}&region=us-east-1&allow_bucket_creation=true"
    storage.resolve(f"s3://key:secret@bucket?{options}")[0].create_dir("bucket")
    return f"{request.param}://key:secret@bucket/{tmp_path.name}/a b/?{options}"


@pytest.mark.parametrize("name", ["model.gz", "deep/é 100%25 #1?.bin"])
def test_files_are_written_listed_read_and_removed(folder, name):
    location = storage.join(folder, name)
    assert storage.list_files(folder) == []
    write(location, b"old")
    write(location, b"0123456789")
    assert storage.is_file(location) and storage.is_folder(folder) and not storage.is_file(folder)
    assert storage.list_files(folder, recursive=True) == [name]
    assert storage.read_bytes(location) == b"0123456789"
    with storage.open_file(location) as file:
        assert file.read_at(3, 4) == b"456"
    storage.remove(location)
    storage.remove(location)
    with pytest.raises(FileNotFoundError) as caught:
        storage.read_bytes(location)
    assert "secret" not in str(caught.value)


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(folder):
    location = storage.join(folder, "model")
    write(location, b"old")
    with pytest.raises(KeyboardInterrupt), storage.write_atomically(location) as file:
        file.write(b"half")
        assert storage.read_bytes(location) == b"old"
        raise KeyboardInterrupt
    assert storage.read_bytes(location) == b"old"
    assert storage.list_files(folder) == ["model"]


def test_a_full_disk_names_the_file(tmp_path):
    with (
        pytest.raises(OSError, match=r"Cannot write '.*model': No space left") as caught,
        storage.write_atomically(tmp_path / "model"),
    ):
        raise OSError(errno.ENOSPC, "full")
    assert caught.value.errno == errno.ENOSPC


def test_relative_and_home_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write("run:1/model", b"x")
    assert storage.read_bytes("~/run:1/model") == b"x"
    assert storage.absolute("run:1") == os.path.join(tmp_path, "run:1")


def test_folders_and_unknown_schemes_are_refused(tmp_path):
    with pytest.raises(IsADirectoryError):
        storage.read_bytes(tmp_path)
    with pytest.raises(IsADirectoryError):
        write(tmp_path, b"")
    with pytest.raises(ValueError, match="Cannot open 'nosuch://a/b'") as caught:
        storage.read_bytes("nosuch://key:secret@a/b")
    assert "secret" not in str(caught.value)


def test_a_link_is_followed_and_a_pipe_is_not_replaced(tmp_path):
    (tmp_path / "latest").symlink_to("model")
    write(tmp_path / "latest", b"new")
    assert (tmp_path / "model").read_bytes() == b"new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="a device or a pipe"):
        write(tmp_path / "pipe", b"")


def test_a_shared_access_signature_is_not_shown():
    folder = "abfss://container@account.dfs.core.windows.net/run?sv=1&sig={}&sp=r"
    assert storage.without_credentials(folder.format("se%2Bcret")) == folder.format("...")
