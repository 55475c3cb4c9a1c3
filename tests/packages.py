"""Builds stand-in packages, and signed repositories of them that the real apt and dnf install from."""

import os
import subprocess
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Package:
    name: str
    version: str = "1"
    files: dict = field(default_factory=dict)  # Each is made executable.
    needs: str = ""
    after_install: str = ""


def run(*argv, cwd, **options):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def write_files(root, files):
    for path, text in files.items():
        file = root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)


class Signer:
    def __init__(self, folder):
        folder.mkdir(mode=0o700)
        self.env = os.environ | {"GNUPGHOME": str(folder)}
        for name in ("current", "retired"):
            self.gpg("--passphrase=", "--quick-generate-key", name, "rsa2048", "sign", "never")

    def gpg(self, *arguments, cwd="/"):
        return run("gpg", "--batch", *arguments, cwd=cwd, env=self.env)

    def close(self):
        run("gpgconf", "--kill", "all", cwd="/", env=self.env)


def apt_repository(folder, packages, signer, suite=None):
    """Flat, unless it has a suite."""
    folder.mkdir(parents=True)
    for each in packages:
        control = f"Package: {each.name}\nVersion: {each.version}\nArchitecture: all\nDepends: {each.needs}\n"
        control += "Maintainer: none\nDescription: stand-in\n"
        scripts = {"DEBIAN/control": control, "DEBIAN/postinst": f"#!/bin/sh\n{each.after_install}\n"}
        write_files(folder / "build" / each.name, each.files | scripts)
        run("dpkg-deb", "--root-owner-group", "--build", f"build/{each.name}", f"{each.name}.deb", cwd=folder)
    top = folder / "dists" / suite if suite else folder
    index = top / "main/binary-amd64" if suite else top
    index.mkdir(parents=True, exist_ok=True)
    (index / "Packages").write_bytes(run("apt-ftparchive", "packages", ".", cwd=folder))
    (top / "Release").write_bytes(run("apt-ftparchive", "release", ".", cwd=top))
    signer.gpg("--local-user=current", "--clearsign", "--output=InRelease", "Release", cwd=top)


def dnf_repository(folder, packages, signer):
    folder.mkdir(parents=True)
    for each in packages:
        write_files(folder / "build" / each.name, each.files | {f"/usr/share/stand-ins/{each.name}": ""})
        spec = [f"Name: {each.name}", f"Version: {each.version}", "Release: 1", "Summary: stand-in", "License: none"]
        spec += ["BuildArch: noarch", "AutoReqProv: no", *([f"Requires: {each.needs}"] if each.needs else [])]
        spec += ["%description", "%files", *each.files, f"/usr/share/stand-ins/{each.name}"]
        if each.after_install:
            spec += ["%post -p <lua>", f"os.execute([==[{each.after_install}]==])"]
        (folder / "spec").write_text("\n".join(spec) + "\n")
        places = [f"--define=_topdir {folder}/top", f"--define=_rpmdir {folder}", f"--dbpath={folder}/top/db"]
        run("rpmbuild", "-bb", f"--buildroot={folder}/build/{each.name}", *places, "spec", cwd=folder)
    signing = ["--define=_gpg_name current", "--define=__gpg /usr/bin/gpg", f"--dbpath={folder}/top/db"]
    run("rpmsign", "--addsign", *signing, *folder.glob("noarch/*.rpm"), cwd=folder, env=signer.env)
    run("createrepo_c", ".", cwd=folder)
