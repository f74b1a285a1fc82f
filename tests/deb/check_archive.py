"""What can be told from the package file alone."""

import platform
import re

from idmx_milter import __version__
from tests.deb.machine import CHECKOUT, built_package
from tests.lab.namespace import run

PACKAGE = built_package()


def test_lintian_finds_nothing():
    run("lintian", "--allow-root", "--fail-on", "error,warning", PACKAGE)


def test_the_version_names_the_debian_release():
    release = platform.freedesktop_os_release()["VERSION_ID"]
    assert run("dpkg-deb", "--field", PACKAGE, "Version").strip() == f"{__version__}+deb{release}"


def test_what_is_bundled_is_locked_and_in_the_copyright_file(tmp_path):
    run("dpkg-deb", "--extract", PACKAGE, tmp_path)
    locked = (CHECKOUT / "requirements.lock").read_text()
    notice = (tmp_path / "usr/share/doc/postfix-idmx/copyright").read_text()
    bundled = list(tmp_path.glob("usr/lib/postfix-idmx/*.dist-info"))
    assert bundled
    for library in bundled:
        name, version = map(re.escape, library.stem.split("-"))
        name = name.replace("_", "[-_]")
        assert re.search(rf"(?m)^{name}=={version}\b", locked)
        assert re.search(rf"(?m)^{name} {version}: ", notice)
