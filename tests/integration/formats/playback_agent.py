"""A mock Claude Code or Codex: `playback_agent.py RECORDING PROMPT_LOG` plays back one exchange.

It writes each recorded frame of the agent, and waits for each recorded frame of the client.
"""

import json
import sys
from pathlib import Path

# Builds after 410e231 query Codex's settings before starting a thread. The recording has no reply.
SETTINGS_RESULTS = {
    "config/read": {"config": {}, "layers": []},
    "hooks/list": {"data": []},
    "skills/list": {"data": []},
}


def get_frame_kind(frame):
    return frame.get("type"), frame.get("method"), frame.get("request", {}).get("subtype")


def read_frames(prompt_log):
    for line in sys.stdin:
        frame = json.loads(line)
        if frame.get("type") == "user" or frame.get("method") == "turn/start":
            with open(prompt_log, "a") as file:
                file.write(line)
        if result := SETTINGS_RESULTS.get(frame.get("method")):
            print(json.dumps({"id": frame["id"], "result": result}), flush=True)
        yield frame


def main(recording, prompt_log):
    client_frames = read_frames(prompt_log)
    actual_ids = {}  # by the id that the recorded client chose
    for record in map(json.loads, Path(recording).read_text().splitlines()):
        frame = record["frame"]
        if record["dir"] == "send":
            actual = next(
                item for item in client_frames if get_frame_kind(item) == get_frame_kind(frame)
            )
            for name in frame.keys() & {"id", "request_id", "uuid"}:
                actual_ids[frame[name]] = actual[name]
            continue
        if "result" in frame and "id" in frame:
            frame["id"] = actual_ids[frame["id"]]
        line = json.dumps(frame)
        for recorded_id, actual_id in actual_ids.items():
            if isinstance(recorded_id, str):
                line = line.replace(json.dumps(recorded_id), json.dumps(actual_id))
        print(line, flush=True)
    for _ in client_frames:  # log any second delivery
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
