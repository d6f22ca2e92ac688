"""What a program sees when it imports and type-checks against the clients."""

import pickle
import re
import subprocess
import sys

from tests.integration.test_docs import CHECKOUT, extract_code_blocks
from tests.support.driver import expect_error

# mypy must reject exactly the lines that end with a comment.
PROGRAM = """
from corral import AsyncClient, Batch, Client, Task

async def main(client: Client, async_client: AsyncClient) -> None:
    client.run("hi", "demo", timeout="5m", worktree=True, permissions="edits", wait=False)
    client.run("hi", "demo", timout=1)  # misspelt
    client.run("hi", "demo", worktree="yes")  # wrong type
    client.exec(["true"], model="m")  # an option of another method
    client.send("agent", "hi", permissions=None, busy="steer")
    client.send("agent", "hi", busy="later")  # wrong literal
    client.batch("tasks.toml", jobs=2, provider="demo")
    client.batch("tasks.toml", on_event=print)  # an option of another method
    client.batch(Batch([Task("a", "hi", after=["b"])], defaults={"worktree": True}), wait=False)
    Task("a", "hi", verfy="true")  # misspelt
    Batch([], defaults={"worktree": "yes"})  # wrong type
    await async_client.create("demo", creation_key="k", on_event=print)
    await async_client.create("demo", modle="m")  # misspelt
    await async_client.workspace_create(pr="1")  # wrong type
"""


def test_mypy_rejects_misspelt_and_mistyped_options(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    error_lines = set(map(int, re.findall(r"(?m)^program.py:(\d+): error", result.stdout)))
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert error_lines == {number for number, line in lines if "#" in line}, result.stdout


def test_readme_program_passes_strict_mypy(tmp_path):
    (program,) = extract_code_blocks(CHECKOUT / "README.md", "python")
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_check_raises_a_picklable_error_with_the_operation(client):
    operation = client.run("error 1 broken", "scripted")
    error = pickle.loads(pickle.dumps(expect_error(operation.check)))
    assert (error.operation, error.problem) == (operation, operation.error)
    rejection = expect_error(client.send, None, "hi")
    assert rejection.operation is None
    assert "failed `create`" in rejection.message


def test_blocking_client_imports_no_slow_module():
    program = "import sys; from corral import Client; Client(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "zmq" in loaded
    assert not loaded & {"asyncio", "tenacity", "pykka", "click", "corral.actors"}
