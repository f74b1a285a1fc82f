import pytest

from idmx_milter.admin.wiring import editor
from idmx_milter.config.load import load_config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.syntax import split_list
from tests.lab.examples import NAMES, Example


def meaning(files):
    main = {name: split_list(value) for name, value in files.main.items()}
    return main, {service.key: (service.fields, service.options) for service in files.services}


def test_there_are_seven_sets():
    assert len(NAMES) == 7


@pytest.mark.parametrize("name", NAMES)
def test_an_example_says_what_setup_would_write(lab, name):
    host = lab.host(f"{name}.test", start=False)
    # As the examples are; Debian drops it after release 13.
    host.postconf("-F", "*/*/chroot=y")
    host.postconf("-F", "qmgr/unix/chroot=n")
    example, postfix = Example(name, host), Postfix(host.config_dir)
    example.install_config()
    example.install_postfix_files(product=False)
    by_setup = editor.plan(postfix, load_config(host.config_file)).wired
    example.install_postfix_files(product=True)
    assert meaning(editor.read_files(postfix)) == meaning(by_setup)
