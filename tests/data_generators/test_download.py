import hashlib
import io
import tarfile
import zipfile

import pytest

from t2t import UserError
from t2t.data_generators import download
from t2t.data_generators.download import extract, maybe_download

BODY = b"some data\n" * 1000
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def server(server):
    server.body = BODY
    return server


def test_a_download_is_checked_and_happens_once(server, tmp_path):
    path = tmp_path / "set" / "file"
    assert maybe_download(f"{server.url}/file", path, SHA256).read_bytes() == BODY
    path.write_bytes(b"the user's own")
    assert maybe_download(f"{server.url}/file", path, SHA256).read_bytes() == b"the user's own"
    assert server.requests == ["/file"]


@pytest.mark.parametrize(
    ("route", "sha256", "message"),
    [("file", "0" * 64, "has changed"), ("missing", SHA256, "404")],
)
def test_a_bad_download_leaves_nothing(server, tmp_path, route, sha256, message):
    with pytest.raises(UserError, match=message):
        maybe_download(f"{server.url}/{route}", tmp_path / "file", sha256)
    assert not list(tmp_path.iterdir())


def test_a_cut_download_is_retried_and_resumed(server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_WAITS", (0, 0))
    with pytest.raises(UserError, match="IncompleteRead"):  # This route always starts again.
        maybe_download(f"{server.url}/short", tmp_path / "file", SHA256)
    assert len(server.requests) == 3 and not (tmp_path / "file").exists()
    assert maybe_download(f"{server.url}/parts", tmp_path / "file", SHA256).read_bytes() == BODY
    assert server.starts == [*range(500, len(BODY), 500)] and len(list(tmp_path.iterdir())) == 1


def test_multi30k_checks_what_it_downloads(server, cli, tmp_path):
    flags = "--problem=translate_ende_multi30k", f"--data_dir={tmp_path}", f"--tmp_dir={tmp_path}"
    mirror = f"--gin_param=TranslateEndeMulti30k.base_url='{server.url}'"
    assert f"put the file at {tmp_path}/multi30k/raw/train.en.gz" in cli.fails(
        "datagen", *flags, mirror
    )
    assert server.requests == ["/raw/train.en.gz"]


def archive(path, name, link=None):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as zipped:
            zipped.writestr(name, BODY)
        return path
    member = tarfile.TarInfo(name)
    member.size = 0 if link else len(BODY)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(path, "w:gz") as tar:
        tar.addfile(member, io.BytesIO(BODY))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_archives_unpack(tmp_path, name):
    assert (extract(archive(tmp_path / name, "x/y"), tmp_path / "out") / "x/y").read_bytes() == BODY


@pytest.mark.parametrize(
    ("name", "member", "link"),
    [("a.zip", "../x", None), ("a.tgz", "y/../../x", None), ("a.tgz", "x", "../../elsewhere")],
)
def test_an_archive_cannot_leave_its_folder(tmp_path, name, member, link):
    with pytest.raises(UserError, match=r"Refusing to unpack .* outside"):
        extract(archive(tmp_path / name, member, link), tmp_path / "inner" / "out")
    assert {path.name for path in tmp_path.rglob("*")} == {name, "inner"}


def test_a_cut_off_archive_leaves_no_folder(tmp_path):
    path = archive(tmp_path / "a.tgz", "x")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match="Refusing to unpack"):
        extract(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_tar_that_ends_in_a_zip_or_between_members(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as tar:
        tar.add(archive(tmp_path / "first.tgz", "x"), "first")
        tar.add(archive(tmp_path / "b.zip", "inner"), "b.zip")
    assert sorted(x.name for x in extract(path, tmp_path / "out").iterdir()) == ["b.zip", "first"]
    with tarfile.open(path) as tar:
        second = tar.getmember("b.zip").offset
    for size in second, second + 76:
        (tmp_path / "cut.tar").write_bytes(path.read_bytes()[:size])
        with pytest.raises(UserError, match="cut short"):
            extract(tmp_path / "cut.tar", tmp_path / "cut")
