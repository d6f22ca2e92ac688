"""Usage: scripts/fixtures COMMIT OUTPUT_DIRECTORY

Install COMMIT, run the scenario with it, and store what it wrote as fixtures.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.integration.formats import release
from tests.integration.formats.manifest import parse_manifest

BOOT_ID = "00000000-0000-4000-8000-000000000001"
# Sockets, locks and logs are not stored formats. bin/python3 links to this machine's interpreter.
EXCLUDED = (
    "*/state/run",
    "*/state/daemon.log",
    "*/state/*-shm",
    "bin/python3",
    "former",
    "boot_id",
    "source",
    "venv",
)


def write_archive(root: Path, output_path: Path, machine_paths: list[Path]) -> None:
    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if any(map(Path(member.name).full_match, EXCLUDED)):
            return None
        content = (root / member.name).read_bytes() if member.isfile() else b""
        for path in machine_paths:
            if bytes(path) in content:
                sys.exit(f"{member.name} contains {path}, a path of this machine.")
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(output_path, "w:xz", format=tarfile.GNU_FORMAT) as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name, filter=filter_member)


def format_schema(schema: dict[str, dict[str, object]]) -> str:
    """One line for each format or struct."""
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f'"{name}": {json.dumps(entries[name])}' for name in sorted(entries))
        + "\n}"
        for section, entries in schema.items()
    )
    return "{" + ",\n".join(sections) + "}\n"


def read_release_schema(source: Path) -> str:
    manifest_path = source / release.MANIFEST_PATH
    if not manifest_path.exists():  # 410e231 is the only release without a manifest
        return (release.CHECKOUT / "tests/fixtures/v1/schema.json").read_text()
    manifest = parse_manifest(manifest_path.read_text())
    return format_schema({section: manifest[section] for section in ("formats", "structs")})


def generate_fixtures(root: Path, output_directory: Path) -> None:
    release.install_agents(root)
    python = "venv/bin/python"
    scenario = [
        release.FIXTURE_ROOT / python,
        "-m",
        "tests.integration.formats.scenario",
        release.FIXTURE_ROOT,
        "--crash",
    ]
    command = release.build_isolated_command(root, BOOT_ID, *scenario)
    subprocess.run(command, cwd=release.CHECKOUT, check=True)

    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "schema.json").write_text(read_release_schema(root / "source"))
    shutil.move(root / "calls.jsonl", output_directory / "calls.jsonl")
    machine_paths = [root, release.CHECKOUT, Path(sys.executable).resolve()]
    write_archive(root, output_directory / "state.tar.xz", machine_paths)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        release.install_release(sys.argv[1], Path(directory), "[temporal]")
        generate_fixtures(Path(directory), Path(sys.argv[2]))


if __name__ == "__main__":
    main()
