"""Replays a recorded exchange to an adapter, and repeats the recorded client's calls.

A line of a recording is `{"t", "dir": "send" | "recv", "frame"}`, where `send` goes to the agent.
The model is the scripted one. Paths are rewritten, and long strings and lists are cut.
"""

import json
from pathlib import Path

import msgspec

from corral.actors.providers import ADAPTERS
from corral.actors.providers.adapter import PromptInput, Setup
from corral.actors.providers.events import TextChunk, WriteInput

FRAMES_DIRECTORY = Path(__file__).parents[2] / "fixtures/frames"


def load_steps(agent, name):
    """Yield frames from the agent, and tuples of an adapter method's name and arguments."""
    methods = {}
    for record in map(
        json.loads, (FRAMES_DIRECTORY / agent / f"{name}.jsonl").read_text().splitlines()
    ):
        frame = record["frame"]
        method = frame.get("method") or frame.get("request", {}).get("subtype")
        if record["dir"] == "recv":
            is_response = "id" in frame and not method
            yield frame | {"id": f"{methods[frame['id']]} 0"} if is_response else frame
            continue
        if method:
            methods[frame.get("id")] = method
        if frame.get("type") == "user":
            yield "encode_prompt", frame["message"]["content"], frame["uuid"]
        elif method == "turn/start":
            yield "encode_prompt", frame["params"]["input"][0]["text"], "uuid"
        elif method in ("interrupt", "turn/interrupt"):
            yield ("encode_interrupt",)


class Player:
    """Drives an adapter, and round-trips it through a checkpoint after every step."""

    def __init__(self, agent, **setup):
        self.adapter = ADAPTERS[agent](Setup("/home/user/repo", **setup))
        self.events = list(self.adapter.start_handshake())
        self.checkpoint = b""

    def play(self, *steps):
        """Return the events that `steps` produce."""
        start_index = len(self.events)
        for step in steps:
            if isinstance(step, tuple):
                method_name, *arguments = step
                if method_name == "encode_prompt":
                    text, turn_id, *options = arguments
                    arguments = PromptInput(text, *options), turn_id
                data = getattr(self.adapter, method_name)(*arguments)
                self.events += [WriteInput(data)] if data else []
            else:
                data = step if isinstance(step, bytes) else json.dumps(step).encode()
                self.events += self.adapter.parse_output(data + b"\n")
            self.checkpoint = msgspec.msgpack.encode(self.adapter)
            self.adapter = msgspec.msgpack.decode(self.checkpoint, type=type(self.adapter))
        return self.events[start_index:]

    def get_events(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def get_text(self, type="text"):
        return "".join(chunk.text for chunk in self.get_events(TextChunk) if chunk.type == type)

    def get_written_frames(self):
        return [
            json.loads(line)
            for write in self.get_events(WriteInput)
            for line in write.data.splitlines()
        ]


def replay_recording(agent, name, **setup):
    player = Player(agent, **setup)
    player.play(*load_steps(agent, name))
    return player


def start_prompted_player(agent, **setup):
    """Return a player that has sent its first prompt. For Claude, its uuid is `first`."""
    player = Player(agent, **setup)
    for step in load_steps(agent, "permission"):
        if isinstance(step, tuple):
            break
        player.play(step)
    player.play(("encode_prompt", "Go", "first"))
    return player
