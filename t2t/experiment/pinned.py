"""Code from a git repository, at one commit.

The cache has a folder for each repository, with one clone and a work tree for each version.
"""

import dataclasses
import hashlib
import importlib
import logging
import os
import re
import shutil
import subprocess
import sys
import types
import urllib.parse
from pathlib import Path, PurePosixPath

from t2t import storage
from t2t.errors import UserError, excerpt
from t2t.experiment import private_imports

_log = logging.getLogger(__name__)

_VERSION = re.compile(r"([0-9]{8}(?:[0-9]{2}){0,3})-([0-9a-f]{7,64})")
_URL = re.compile(r"(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")
_SHORT = re.compile(r"[\w-]+(\.[\w-]+)+(/[\w~][\w.~-]*){2,}")
_GIT_SECONDS = 600

# The work trees that `import_module` has used, each with its pin.
imported: dict[Path, str] = {}


@dataclasses.dataclass(frozen=True)
class Pin:
    """With no `version` it is the live work tree. `path` lies within the repository."""

    repo: str
    version: str
    path: str

    @classmethod
    def create(cls, repo: str, version: str, path: str) -> "Pin":
        if not repo or repo.startswith("-") or re.search(r"[\0-\x1f]|(//|@)-", repo):
            raise UserError(f"The repository {excerpt(repo)} looks like an option, or is no name.")
        if os.path.isdir(local := os.path.expanduser(repo)):
            repo = os.path.abspath(local)
        elif not (_URL.fullmatch(repo) or _SHORT.fullmatch(repo)):
            raise UserError(
                f"The repository {excerpt(repo)} is not host/owner/name, a URL or a folder."
            )
        if re.match(r"\w+://[^/]*:[^/]*@", repo):
            raise UserError("The repository's URL holds a password. Use a git credential helper.")
        if version and not _VERSION.fullmatch(version):
            raise UserError(
                f"The version {excerpt(version)} must be <date>-<commit>, as in 20240131-1a2b3c4: "
                "8, 10, 12 or 14 digits, and at least 7 hex digits."
            )
        parts = PurePosixPath(path.replace("\\", "/"))
        if parts.is_absolute() or ".." in parts.parts:
            raise UserError(
                f"The path {excerpt(path)} must lie within the repository, with no `..`."
            )
        return cls(repo, version, "/".join(parts.parts))

    @classmethod
    def parse(cls, text: str) -> "Pin | None":
        """Reads `<repo>@<version>[:subdir]`. None for what can only be a plain directory."""
        if os.path.isdir(os.path.expanduser(text)):
            return None
        if match := re.fullmatch(r"(.+)@([0-9][^/:@.]*|)(?::([^@]*))?", text):
            return cls.create(match[1], match[2], match[3] or "")
        if _URL.fullmatch(text) or _SHORT.fullmatch(text):
            return cls.create(text, "", "")
        match = re.fullmatch(r"(.+)@([^/:@]+)(?::([^@]*))?", text)
        return cls.create(match[1], match[2], match[3] or "") if match else None

    def __str__(self) -> str:
        return f"{self.repo}@{self.version}" + (f":{self.path}" if self.path else "")

    def folder(self) -> Path:
        folder = self.within(self.work_tree(), self.path)
        if not folder.is_dir():
            raise UserError(f"{self.repo}@{self.version} has no folder {self.path}.")
        return folder

    def within(self, tree: Path, path: str) -> Path:
        if not (found := (tree / path).resolve()).is_relative_to(tree):
            raise UserError(f"{path} links to a place outside {self.repo}.")
        modules = tree / ".gitmodules"
        listed = modules.read_text("utf-8", "replace") if modules.is_file() else ""
        for name in re.findall(r"^\s*path\s*=\s*(.*\S)", listed, re.MULTILINE):
            if found.is_relative_to(tree / name) and not any((tree / name).glob("*")):
                raise UserError(
                    f"{name} is a submodule of {self.repo}, and those are not fetched. Pin the "
                    "submodule's own repository."
                )
        return found

    def work_tree(self) -> Path:
        """Fetches only if the commit is unknown."""
        local = Path(urllib.parse.unquote(self.repo.removeprefix("file://")))
        if not self.version and local.is_absolute() and (local / ".git").exists():
            return self._live(local.resolve())
        name = re.sub(
            r"[^\w-]", "_", re.split("[/:]", self.repo.rstrip("/").removesuffix(".git"))[-1]
        )
        home = _cache_dir() / f"{name}-{hashlib.sha256(self.repo.encode()).hexdigest()[:12]}"
        home.mkdir(parents=True, exist_ok=True)
        clone = home / "clone" / name
        with storage.locked(home / ".lock", "", wait=True):
            if is_new := not clone.exists():
                url = f"https://{self.repo}" if _SHORT.fullmatch(self.repo) else self.repo
                _log.info("Cloning %s", url)
                with storage.staged(clone) as staged:
                    self._git(home, "clone", "--quiet", "--no-hardlinks", "--", url, str(staged))
            if not self.version:
                return self._live(clone)
            commit = self._commit(clone, may_fetch=not is_new)
            if not (tree := home / commit / name).exists():
                with storage.staged(tree) as staged:
                    index = {"GIT_INDEX_FILE": str(staged.parent / "index")}
                    self._git(clone, "read-tree", commit, **index)
                    self._git(clone, "checkout-index", "--all", f"--prefix={staged}/", **index)
            return tree

    def _live(self, tree: Path) -> Path:
        dated = self._git(tree, "log", "-1", "--date=format:%Y%m%d", "--format=%cd-%H")
        message = "Using the live work tree %s, which can change. To pin its commit: %s"
        _log.warning(
            message, tree, dataclasses.replace(self, version=dated[:21]), extra={"once": True}
        )
        return tree

    def _commit(self, clone: Path, may_fetch: bool) -> str:
        date, digits = self.version.split("-")
        # Unlike a plain revision, this cannot be taken for a branch or a tag of the same name.
        objects = self._git(clone, "rev-parse", f"--disambiguate={digits}").split()
        commits = [x for x in objects if self._git(clone, "cat-file", "-t", x) == "commit"]
        if not commits and may_fetch:
            _log.info("Fetching %s", self.repo)
            self._git(clone, "fetch", "--quiet", "--force", "--tags", "origin")
            return self._commit(clone, may_fetch=False)
        if len(commits) != 1:
            count = "several commits that start with" if commits else "no commit"
            raise UserError(f"{self.repo} has {count} {digits}.")
        true = self._git(
            clone, "log", "-1", "--date=format:%Y%m%d%H%M%S", "--format=%cd", commits[0]
        )
        if not true.startswith(date):
            raise UserError(
                f"The date of the version {self.version} does not match its commit, which is "
                f"{true[: len(date)]}-{digits}."
            )
        return commits[0]

    def _git(self, folder: Path, *arguments: str, **variables: str) -> str:
        if shutil.which("git") is None:
            raise UserError("A pinned import needs git. Install it, as with `apt install git`.")
        # A git hook that runs us sets these for its own repository.
        foreign = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
        environment = {k: v for k, v in os.environ.items() if k not in foreign} | variables
        environment |= {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "GIT_TERMINAL_PROMPT": "0"}
        try:
            done = subprocess.run(
                ["git", "-c", "log.showSignature=false", *arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_GIT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UserError(
                f"git {arguments[0]} took over {_GIT_SECONDS} s for {self.repo}."
            ) from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise UserError(f"git {arguments[0]} failed for {self.repo}: {cause}")
        return done.stdout.decode().strip()


def _cache_dir() -> Path:
    folder = os.environ.get("T2T_IMPORT_CACHE") or storage.cache_dir() / "imports"
    return Path(folder).expanduser().resolve()


def import_module(repo: str, path: str, version: str) -> types.ModuleType:
    """The work tree is a package with a private name, so two versions share no module."""
    pin = Pin.create(repo, version, path)
    tree = dataclasses.replace(pin, path="").work_tree()
    parts = PurePosixPath(pin.path.removesuffix(".py").removesuffix("__init__")).parts
    places = (pin.within(tree, "/".join(parts) + end) for end in ("", ".py"))
    if not any(map(Path.exists, places)) or any("." in part for part in parts):
        raise UserError(f"{repo}@{version} has no Python file or package {path}.")
    package = f"_t2t_pinned_{hashlib.sha256(os.fsencode(tree)).hexdigest()[:12]}"
    if tree not in imported:
        names = private_imports.modules_in(tree) - sys.stdlib_module_names - {"t2t"}
        own = {name: f"{package}.{name}" for name in names}
        if (tree / "__init__.py").is_file() and tree.name != "t2t":
            own.setdefault(tree.name, package)
        private_imports.give_names(tree, private_imports.Names(own))
    imported[tree] = str(dataclasses.replace(pin, path=""))
    private_imports.import_package(package, tree)
    return importlib.import_module(".".join([package, *parts]))
