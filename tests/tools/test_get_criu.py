"""tools/get-criu with a real apt, whose mirror is a folder."""

import hashlib
import os
import shutil
import subprocess

import pytest
from support.paths import ROOT

CRIU = ROOT / ".deps/criu"

pytestmark = pytest.mark.skipif(not (shutil.which("apt-get") and CRIU.exists()), reason="needs apt and .deps/criu")


def run(*command, check=True, **options):
    return subprocess.run(command, capture_output=True, text=True, check=check, **options)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The fetched CRIU, packed again with its libraries."""
    tree = tmp_path_factory.mktemp("package") / "criu"
    libraries = shutil.copytree(CRIU / "lib", tree / "usr/lib/x86_64-linux-gnu")
    for folder in ["usr/sbin", "DEBIAN"]:
        (tree / folder).mkdir(mode=0o755)
    (libraries / "criu").rename(tree / "usr/sbin/criu")
    (libraries / "loader").rename(libraries / "ld-linux-x86-64.so.2")
    (tree / "DEBIAN/control").write_text("Package: criu\nVersion: 1\nArchitecture: all\n")
    run("dpkg-deb", "-Znone", "--build", tree)
    return tree.with_suffix(".deb")


def get_criu(folder, package, **versions):
    """Runs it on a host that keeps to its own release in each way that apt has. The mirror has these releases."""
    mirror = folder / "mirror"
    mirror.mkdir()
    (mirror / "criu.deb").symlink_to(package)
    file = f"Filename: criu.deb\nSize: {package.stat().st_size}\n"
    file += f"SHA256: {hashlib.sha256(package.read_bytes()).hexdigest()}\n"
    for suite, version in ({"bookworm": "3.17.1-2"} | versions).items():
        index = f"Package: criu\nVersion: {version}\nArchitecture: all\n{file}".encode()
        (mirror / f"dists/{suite}/main/binary-amd64").mkdir(parents=True)
        (mirror / f"dists/{suite}/main/binary-amd64/Packages").write_bytes(index)
        (mirror / f"dists/{suite}/Release").write_text(
            f"Label: Debian\nSuite: {suite}\nDate: Sat, 01 Jan 2000 00:00:00 UTC\nArchitectures: amd64\n"
            f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} main/binary-amd64/Packages\n"
        )
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb copy:{mirror} bookworm main\n")
    (folder / "preferences").write_text("Package: *\nPin: release a=/forky|sid/\nPin-Priority: -1\n")
    (folder / "apt.conf").write_text(f"""
        Dir {{ Etc "{folder}"; Cache "{folder}"; State "{folder}"; }};
        Acquire::AllowInsecureRepositories "true"; APT::Get::AllowUnauthenticated "true";
        APT::Default-Release "bookworm";
        APT::Update::Post-Invoke {{ "echo >>{folder}/hooks"; }};
    """)
    env = os.environ | {"APT_CONFIG": str(folder / "apt.conf")}
    run("apt-get", "update", env=env)
    (folder / "hooks").unlink()
    return run(ROOT / "tools/get-criu", folder / "criu", env=env, check=False)


@pytest.mark.parametrize("versions", [{"forky": "4.2.1-1"}, {"forky": "4.1.1-3", "sid": "1:4.2.1-2+b1"}])
def test_it_finds_a_tested_version_whatever_release_the_host_keeps_to(tmp_path, package, versions):
    result = get_criu(tmp_path, package, **versions)
    assert result.returncode == 0, result.stderr
    assert run(tmp_path / "criu/criu", "--version").stdout == run(CRIU / "criu", "--version").stdout
    assert not (tmp_path / "hooks").exists()


def test_it_names_and_refuses_other_versions(tmp_path, package):
    result = get_criu(tmp_path, package, forky="4.2.10-1", sid="4.3-1")
    assert result.returncode == 1 and "but only: 4.2.10 4.3." in result.stderr
    assert not (tmp_path / "criu").exists()
