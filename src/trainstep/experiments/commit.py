"""Which commit this code is: git knows, and in a copy without git a stamp made beforehand does."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

from trainstep.files import write_atomically

PACKAGE = Path(__file__).parents[1]
STAMP_VARIABLE = "TRAINSTEP_SOURCE_STAMP"  # the path of a file from write_stamp
MODIFIED = "-modified"


def source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        digest.update(name.encode() + b"\0" + (package / name).read_bytes() + b"\0")
    return digest.hexdigest()


def commit_from_git(package: Path) -> str | None:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(package), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # not an install inside another project
        changed = git("status", "--porcelain", "--", "*.py")
        return git("rev-parse", "--short=12", "HEAD") + (MODIFIED if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def commit_from_stamp(package: Path) -> str | None:
    path = os.environ.get(STAMP_VARIABLE)
    if not path or not os.path.isfile(path):
        return None
    stamp = json.loads(Path(path).read_bytes())
    if stamp["commit"] is None or stamp["digest"] == source_digest(package):
        return stamp["commit"]
    return stamp["commit"].removesuffix(MODIFIED) + MODIFIED


def source_commit(package: Path = PACKAGE) -> str | None:
    """The commit, marked if the code has changed since; ``None`` if it is unknown."""
    # A tree may have been copied over an older checkout, so a clean stamp beats a changed checkout.
    known = [commit for commit in (commit_from_git(package), commit_from_stamp(package)) if commit]
    return min(known, key=lambda commit: commit.endswith(MODIFIED), default=None)


def write_stamp(path: Path, package: Path = PACKAGE) -> None:
    stamp = {"commit": commit_from_git(package), "digest": source_digest(package)}
    write_atomically(path, json.dumps(stamp, indent=1) + "\n")
