import errno
import os
import pickle
import stat
import traceback
from pathlib import Path

import pytest
from pyarrow import fs

import distnn
from distnn import data, interop, nn, storage
from tests.data.images.files import write_cifar
from tests.train.helpers import rows, trained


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


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_no_more_open(tmp_path, mode):
    write(tmp_path / "model", b"old")
    (tmp_path / "model").chmod(mode)
    with storage.write_atomically(tmp_path / "model") as file:
        file.write(b"new")
        assert not any(path.stat().st_mode & 0o077 & ~mode for path in tmp_path.iterdir())
    assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == mode


def test_a_replaced_file_keeps_its_group(tmp_path):
    write(tmp_path / "model", b"old")
    groups = {12345} if os.getuid() == 0 else set(os.getgroups()) - {(tmp_path / "model").stat().st_gid}
    if not groups:
        pytest.skip("needs a second group")
    os.chown(tmp_path / "model", -1, min(groups))
    write(tmp_path / "model", b"new")
    assert (tmp_path / "model").stat().st_gid == min(groups)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("dbfs:/models/m", "/dbfs/.* or /Volumes/"),
        ("dbfs:///models/m", "/dbfs/.* or /Volumes/"),
        ("maprfs:/models/m", "no scheme that distnn knows"),
        (Path("s3://bucket/m"), "in a str and not a Path"),
    ],
)
def test_an_unknown_scheme_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, location, message):
    monkeypatch.chdir(tmp_path)
    for use in lambda: distnn.save(nn.ReLU(), location), lambda: trained(rows(), 1, checkpoint_dir=location):
        with pytest.raises(ValueError, match=message):
            use()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("location", ["hdfs:///models/m", "hdfs:/models/m"])
def test_hdfs_without_a_host_is_hadoops_default_file_system(tmp_path, monkeypatch, request, location):
    """There is no libhdfs here, so a local folder stands for what pyarrow's class connects to."""
    clusters = {("default", 0): fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())}
    monkeypatch.setattr(fs, "HadoopFileSystem", lambda *address: clusters[address])
    monkeypatch.setattr(os, "getpid", lambda: request.node.nodeid)  # Clients are cached by process.
    assert storage.resolve(location) == (clusters["default", 0], "/models/m")


def test_files_are_listed_by_name_where_paths_have_backslashes(tmp_path, monkeypatch):
    class AsOnWindows(fs.LocalFileSystem):
        def get_file_info(self, selector):
            return super().get_file_info(fs.FileSelector(selector.base_dir.replace("\\", "/")))

    (tmp_path / "step-1").touch()
    with monkeypatch.context() as windows:
        windows.setattr(fs, "LocalFileSystem", AsOnWindows)
        windows.setattr(os, "sep", "\\")
        windows.setattr(os.path, "abspath", lambda path: path.replace("/", "\\"))
        names = storage.list_files(str(tmp_path))
    assert names == ["step-1"]


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("s3://KEY:p@s3cret@bucket/m", "s3://bucket/m"),
        ("s3a://KEY:12/s3+cr?et@bucket/m", "s3a://..."),
        ("s3://KEY:s3cret@bucket/me@example.org/m", "s3://..."),
        (Path("gs://KEY:s3cret@bucket/m"), "gs:/bucket/m"),
        ("s3://b/m?X-Amz-Security-Token=s3cret&region=eu-west-1", "s3://b/m?region=eu-west-1"),
        ("abfss://box@account.dfs.core.windows.net/m?sv=1&sig=s3cret", "abfss://box@account.dfs.core.windows.net/m"),
        *((same, same) for same in ["hdfs://host:8020/a@b.org/m", "s3://b/a:b@2x", "file:/a:b@c", "/why?a=b:c@d"]),
    ],
)
def test_a_location_is_shown_without_its_credentials_and_with_all_else(location, shown):
    assert storage.without_credentials(location) == shown


def test_a_location_that_is_shown_without_credentials_still_opens_with_them(folder):
    file = pickle.loads(pickle.dumps(storage.join(storage.absolute(folder), "model")))
    assert "secret" not in f"{file} {file!r} {[file]}"
    assert storage.resolve(file)[0] == storage.resolve(folder)[0]


READERS = {
    "model": distnn.load,
    "stage": interop.load_stage,
    "weights": lambda location: interop.load_weights(nn.ReLU(), location),
    "save": lambda location: distnn.save(nn.ReLU(), location),
    "mnist": data.load_mnist,
    "cifar": data.load_cifar10,
    "records": lambda location: data.ByteLabelSource(storage.join(location, "test_batch.bin"), 10, 100_000),
    "checkpoints": lambda location: trained(rows(), 1, checkpoint_dir=location),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize(
    "form", ["file://KEY:{1}@{0}", "file://KEY:p@{1}@{0}", "file://{0}?sig={1}", "no://K:a/{1}@{0}"]
)
def test_no_error_or_warning_repeats_a_locations_secret(tmp_path, caplog, read, form):
    write_cifar(tmp_path)
    for name in "data_batch_1.bin", "step-000000000001.safetensors":
        (tmp_path / name).write_bytes(b"damaged")
    secret = "".join(["s3", "cret"])  # A traceback has the source's lines.
    with pytest.raises((ValueError, OSError)) as caught:
        read(form.format(tmp_path, secret))
    error = caught.value
    while error:
        assert secret not in "".join(traceback.format_exception(error)) + repr(error) + caplog.text
        error = error.__cause__ or error.__context__
