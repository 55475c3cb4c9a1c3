import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from ibtestbed import paths

DATA_FOLDERS = ("campaigns", "inventory", "playbooks", "roles", "workloads")


def build_wheel(folder):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=paths.DATA, check=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_carries_every_file_that_a_checkout_runs_from(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("ibtestbed/")}
    wanted = {
        ("ibtestbed/_data/" if folder in DATA_FOLDERS else "") + str(file.relative_to(paths.DATA))
        for folder in ("ibtestbed", *DATA_FOLDERS)
        for file in (paths.DATA / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert packed == wanted


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_as_an_ordinary_user(source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (work := folder / "a user's folder").mkdir()
        package = build_wheel(folder) if source == "wheel" else f"git+{paths.DATA.as_uri()}"
        as_user, python = {}, sys.executable
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            # Root's own Python may be in a folder that others cannot read.
            as_user, python = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}, "/usr/bin/python3"
            shutil.chown(work, nobody.pw_uid, nobody.pw_gid)
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "--quiet"]
        subprocess.run([*pip, "--constraint", paths.DATA / "constraints.txt", package], check=True)
        env = {"PATH": "/usr/bin:/bin", "HOME": str(work)}
        argv = [folder / "venv/bin/ibtestbed", "run", "demo", "--out", "run"]
        subprocess.run(argv, cwd=work, env=env, check=True, **as_user)
        trials = json.loads((work / "run/summary.json").read_text())["trials"]
        assert [trial["integrity"] for trial in trials] == ["identical"] * 4
