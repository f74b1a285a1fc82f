"""Wire IDMX into Postfix, make missing keys and print the DNS records.

Without a configuration, it proposes one from Postfix's own settings. Running it
again changes nothing; run it after changing config.toml or Postfix's filters.
"""

import argparse
import os

from idmx_milter.cli.records import print_records
from idmx_milter.config.load import load_config
from idmx_milter.errors import OperatorError
from idmx_milter.keys import create_key
from idmx_milter.layout import make_directories
from idmx_milter.postfix import editor, wiring
from idmx_milter.postfix.instance import Postfix

EXAMPLES = """\
  postfix-idmx setup --dry-run
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    if os.geteuid() != 0:
        raise OperatorError("setup changes Postfix's configuration; run it as root")
    postfix = Postfix(config.postfix_dir)
    current = editor.read_files(postfix)
    unwired = wiring.unwire(current, editor.read_record(postfix))
    settings = editor.settings_of(postfix, current, unwired)
    wired = wiring.wire(unwired, settings, config)
    make_directories(config, postfix, settings)
    for signing in config.signing.values():
        if not signing.current.path.exists():
            create_key(signing.current)
    if changes := editor.difference(current, wired):
        print("\n".join(changes))
        editor.apply(postfix, current, wired, wiring.record_of(unwired, wired))
    print_records(config)
    return 0
