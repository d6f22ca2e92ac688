"""Enlarges a stopped daemon's journal with copies of real rows: real work would take too long."""

import sqlite3
from contextlib import closing

from corral.protocol.storage.home import Home
from scripts.benchmarks.trial import Trial, expect_equal


def copy_rows(trial: Trial, names: dict[str, str], tables: dict[str, str], count: int) -> None:
    """Make `count` copies of some rows of each table, each with random values for `names`.

    `names` has the template's identifiers, and `tables` the SQL condition that selects the rows.
    """
    with closing(sqlite3.connect(Home(trial.root / "home").journal)) as db, db:
        random_columns = ", ".join(f"lower(hex(randomblob(10))) AS {name}" for name in names)
        db.execute(f"""
            CREATE TEMP TABLE copies AS
            WITH RECURSIVE counter(n) AS (SELECT 1 UNION SELECT n + 1 FROM counter LIMIT {count})
            SELECT {random_columns} FROM counter
        """)
        for table, condition in tables.items():
            values = {
                column: _build_value_sql(column, column_type, names)
                for _, column, column_type, *_ in db.execute(f"PRAGMA table_info({table})")
                if (table, column) != ("operations", "number")
            }
            query = f"""
                INSERT INTO {table} ({", ".join(values)}) SELECT {", ".join(values.values())}
                FROM (SELECT * FROM {table} WHERE {condition}) AS template, copies
            """
            expect_equal(db.execute(query, names).rowcount >= count, True)


def _build_value_sql(column: str, column_type: str, names: dict[str, str]) -> str:
    value = f"template.{column}"
    if column_type in ("TEXT", "BLOB"):
        for name in names:
            value = f"replace({value}, :{name}, copies.{name})"
    return f"CAST({value} AS {column_type})"
