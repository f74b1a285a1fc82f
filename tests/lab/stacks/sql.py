"""One MariaDB for the lab, with a database for each stack that wants one."""

import re
import shutil

from tests.lab.namespace import run
from tests.lab.opendkim import listens
from tests.lab.stacks.programs import Program


def _quoted(value):
    return "'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"


class MariaDb:
    def __init__(self, lab):
        home = lab.directory / "mariadb"
        home.mkdir()
        shutil.chown(home, "mysql", "mysql")
        self._socket = home / "socket"
        # Without InnoDB and the grant tables, it starts from an empty directory in a moment.
        command = [
            *("mariadbd", "--no-defaults", f"--datadir={home}", f"--socket={self._socket}"),
            *("--bind-address=127.0.0.1", "--skip-name-resolve", "--skip-grant-tables"),
            *("--skip-innodb", "--default-storage-engine=MyISAM", "--max-connections=1000"),
        ]
        self.process = Program(command, lab.directory / "mariadb.output", "mysql")
        lab.on_exit(self.process.kill)
        self.process.launch()
        self.process.wait_until(lambda: listens("127.0.0.1", 3306) and self._socket.exists())

    def execute(self, statements):
        run("mariadb", "--no-defaults", f"--socket={self._socket}", input=statements.encode())


def write_sql_tables(stack, tables, queries):
    """Replaces the stack's rows, and writes sql/NAME.cf for each query.

    `tables` maps "name(column, ...)" to rows.
    """
    database = re.sub(r"\W", "_", stack.domain)
    statements = [f"CREATE DATABASE IF NOT EXISTS {database} CHARSET utf8mb4", f"USE {database}"]
    for table, rows in tables.items():
        name, *columns = re.findall(r"\w+", table)
        typed = ", ".join(f"{column} TEXT" for column in columns)
        statements += [f"CREATE TABLE IF NOT EXISTS {name} ({typed})", f"LOCK TABLE {name} WRITE"]
        statements += [f"DELETE FROM {name}"]
        statements += [f"INSERT INTO {name} VALUES ({','.join(map(_quoted, row))})" for row in rows]
        statements += ["UNLOCK TABLES"]
    stack.lab.mariadb.execute(";\n".join(statements))
    for name, query in queries.items():
        access = f"hosts = 127.0.0.1:3306\nuser = postfix\npassword = lab\ndbname = {database}\n"
        stack.files.table(f"sql/{name}.cf", f"{access}query = {query}\n", secret=True)
