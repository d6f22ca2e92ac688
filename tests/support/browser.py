"""Drives headless Chromium through the DevTools protocol, over a pair of pipes."""

import base64
import itertools
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# Chromium reads commands from descriptor 3 and writes to 4. It can resolve no host name.
_LAUNCHER = 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
_OPTIONS = (
    "--headless",
    "--no-sandbox",  # or else it refuses to run as root
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
)


class Browser:
    """One tab. `events` has the DevTools events since the latest `load_page`."""

    def __init__(self, commands: IO[bytes], replies: IO[bytes]) -> None:
        self.events: list[dict[str, Any]] = []
        self._commands, self._replies, self._buffer = commands, replies, b""
        self._call_ids = itertools.count(1)
        self._session: dict[str, str] = {}
        self._width = 0
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self._call(f"{domain}.enable")

    def load_page(self, path: Path, *, width: int, color_scheme: str = "light") -> None:
        self._width = width
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **metrics)
        features = [{"name": "prefers-color-scheme", "value": color_scheme}]
        self._call("Emulation.setEmulatedMedia", features=features)
        self._call("Page.setLifecycleEventsEnabled", enabled=True)
        self.events.clear()
        loader_id = self._call("Page.navigate", url=path.as_uri())["loaderId"]
        while not any(
            (event["name"], event["loaderId"]) == ("load", loader_id)
            for event in self.select_events("Page.lifecycleEvent")
        ):
            self.events.append(self._read_message())

    def select_events(self, method: str) -> list[dict[str, Any]]:
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression: str) -> Any:
        """The page's Content-Security-Policy does not apply to `expression` itself."""
        reply = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def capture_screenshot(self, height: int, scale: float = 1.5) -> bytes:
        clip = {"x": 0, "y": 0, "width": self._width, "height": height, "scale": scale}
        reply = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(reply["data"])

    def _call(self, method: str, **params: object) -> Any:
        call = {"id": next(self._call_ids), "method": method, "params": params, **self._session}
        self._commands.write(json.dumps(call).encode() + b"\0")
        self._commands.flush()
        while (message := self._read_message()).get("id") != call["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _read_message(self) -> Any:
        while b"\0" not in self._buffer:
            chunk = os.read(self._replies.fileno(), 1 << 20)
            assert chunk, "Chromium has exited. Is the program `chromium` installed?"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)


@contextmanager
def open_browser(profile_directory: Path) -> Iterator[Browser]:
    """Chromium exits when its command pipe is closed."""
    with subprocess.Popen(
        ["sh", "-c", _LAUNCHER, "sh", *_OPTIONS, f"--user-data-dir={profile_directory}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"XDG_CONFIG_HOME": str(profile_directory)},  # for its crash handler
    ) as process:
        assert process.stdin and process.stdout
        yield Browser(process.stdin, process.stdout)
