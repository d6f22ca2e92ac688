"""Compare corral with its peers, which are installed into .cache/bench on first use."""

import argparse
import json
import os
import platform
import shutil
from dataclasses import asdict
from fnmatch import fnmatch

from scripts.benchmarks import report
from scripts.benchmarks.cases import ROWS
from scripts.benchmarks.comparison import measure_row


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name:32}{row.title}" for row in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names, or patterns such as 'cli-*'")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    parser.add_argument(
        "--markdown", action="store_true", help="print a table and a chart for docs"
    )
    parser.add_argument("--rounds", type=int, default=3, help="how often each row is measured")
    parser.add_argument("--scale", type=float, default=1, help="multiply the sample counts")
    options = parser.parse_args()
    for pattern in options.rows:
        if not any(fnmatch(row.name, pattern) for row in ROWS):
            parser.error(f"No row matches {pattern!r}. Run with --help to list the rows.")
    os.environ.pop("CORRAL_AGENT", None)  # an inherited ID belongs to another home

    selected_rows = [
        row for row in ROWS if any(fnmatch(row.name, pattern) for pattern in options.rows)
    ]
    if any(row.name == "temporal" for row in selected_rows) and not shutil.which("temporal"):
        parser.error("The row 'temporal' needs `temporal` on PATH: conda-forge's temporalio-cli.")
    results = [measure_row(row, options.scale, options.rounds) for row in selected_rows]
    machine = f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    if options.json:
        print(json.dumps({"machine": machine, "rows": list(map(asdict, results))}, indent=2))
    elif options.markdown:
        print(report.format_markdown(results, machine))
    else:
        report.print_table(results, machine)


if __name__ == "__main__":
    main()
