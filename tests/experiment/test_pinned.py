import json
import os
import shutil
import subprocess

import pytest

import t2t
from t2t import UserError
from t2t.experiment.pinned import Pin
from tests import helpers


class Repo:
    def __init__(self, path):
        self.path, self.url = path, path.as_uri()
        path.mkdir()
        self.git("init")

    def git(self, *arguments, **variables):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        environment = os.environ | variables
        return subprocess.check_output(
            ["git", *who, *arguments], cwd=self.path, env=environment
        ).decode()

    def commit(self, day, **files):
        """Returns the version. Two underscores in a file's name stand for a slash."""
        for name, text in files.items():
            (path := self.path / f"{name.replace('__', '/')}.py").parent.mkdir(exist_ok=True)
            path.write_text(text)
        self.git("add", ".")
        self.git("commit", "-m", "A change", GIT_COMMITTER_DATE=f"2024-01-{day}T23:30:15-0800")
        return f"202401{day}-{self.git('rev-parse', 'HEAD')[:7]}"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("T2T_IMPORT_CACHE", str(tmp_path / "cache"))
    return Repo(tmp_path / "lab")


def test_two_versions_load_together_and_only_an_unknown_commit_is_fetched(repo, tmp_path):
    uses = "from . import sizes\ndef size():\n import parts.sizes\n return parts.sizes.N, sizes.N"
    first = repo.commit(10, parts__gate=uses, parts__sizes="N = 1")
    old = t2t.import_(repo.url, "parts/gate.py", first)
    second = repo.commit(11, parts__sizes="N = 2")
    new = t2t.import_(repo.url, "parts/gate", second)
    assert (old.size(), new.size()) == ((1, 1), (2, 2))
    assert (
        len([*tmp_path.glob("cache/*/*/lab")]) == 3
        and len([*tmp_path.glob("cache/*/*/lab/.git")]) == 1
    )
    shutil.rmtree(repo.path)
    for digits in "23", "2330", "233015":
        assert t2t.import_(repo.url, "parts/gate.py", first.replace("-", f"{digits}-")) is old
    with pytest.raises(UserError, match="git fetch failed"):
        t2t.import_(repo.url, "parts/gate.py", "20240110-0000000")


def test_with_no_version_it_is_the_live_work_tree(repo, caplog):
    version = repo.commit(10, value="N = 1")
    (repo.path / "value.py").write_text("N = 22")
    assert t2t.import_(repo.path, "value.py").N == 22
    assert f"To pin its commit: {repo.path}@{version}" in caplog.text
    assert t2t.import_(repo.path, "value.py", version).N == 1


def test_mistakes(repo, tmp_path):
    (tmp_path / "outside.py").write_text("")
    (repo.path / "link.py").symlink_to(tmp_path / "outside.py")
    version = repo.commit(10, value="N = 1")
    repo.git("branch", "abcdef0")
    for arguments, message in (
        ((repo.url, "value.py", version.replace("0110", "0111")), f"which is {version}"),
        ((repo.url, "value.py", "20240110-abcdef0"), "has no commit abcdef0"),
        ((repo.url, "value.py", version[:-1]), "<date>-<commit>"),
        ((repo.url, "value.py", version.replace("-", "1-")), "<date>-<commit>"),
        ((repo.url, "a/../../value.py", version), "no `..`"),
        ((repo.url, "link.py", version), "outside"),
        ((repo.url, "other.py", version), "no Python file or package other.py"),
        (("--upload-pack=false", "value.py", version), "looks like an option"),
        ((f"{repo.url}-gone", "value.py", version), "git clone failed"),
    ):
        with pytest.raises(UserError, match=message):
            t2t.import_(*arguments)


def test_how_a_pin_is_read():
    """Reading one contacts nothing."""
    version = "20240110-abcdef0"
    for name in "example.invalid/lab/parts", "git@example.invalid:lab/parts.git":
        assert Pin.parse(f"{name}@{version}:a/b") == Pin(name, version, "a/b")
        assert Pin.parse(name) == Pin.parse(f"{name}@") == Pin(name, "", "")
    assert Pin.parse("no/such/folder") is None
    for text, message in (
        ("example.invalid/lab/parts@main", "<date>-<commit>"),
        (f"https://me:secret@example.invalid/parts@{version}", "holds a password"),
        (f"helper::address@{version}", "not host/owner/name"),
    ):
        with pytest.raises(UserError, match=message):
            Pin.parse(text)


def test_a_run_records_its_pin_and_never_fetches_it_unasked(cli, repo, toy, tmp_path, monkeypatch):
    code = helpers.USER_IMPORTS + "@registry.register_model\nclass PinnedNet(Transformer): pass\n"
    version, run = repo.commit(10, usr__net=code), tmp_path / "run"
    repo.commit(11, usr__net="raise SystemExit('The wrong commit.')  # register_model")
    monkeypatch.chdir(tmp_path)
    flags = (
        f"--output_dir={run}",
        "--model=pinned_net",
        "--train_steps=1",
        "--local_eval_frequency=0",
    )
    cli("trainer", *toy.flags, *flags, f"--t2t_usr_dir=lab@{version}:usr")
    pin = f"{repo.path}@{version}:usr"
    assert json.loads((run / "run.json").read_text())["t2t_usr_dir"] == pin

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.delitem(t2t.registry.MODELS._entries, "pinned_net")
    assert f"Pass --t2t_usr_dir={pin}" in cli.fails("decoder", flags[0])
    assert not (tmp_path / "cache").exists()


def test_a_submodule_is_refused_by_name(repo):
    (repo.path / ".gitmodules").write_text('[submodule "x"]\n\tpath = vendor\n\turl = ../x\n')
    (repo.path / "vendor").mkdir()
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    version = repo.commit(10, own="N = 1")
    for path in "vendor", "vendor/layer.py":
        with pytest.raises(UserError, match="vendor is a submodule"):
            t2t.import_(repo.url, path, version)
