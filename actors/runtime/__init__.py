"""The actor runtime: event loops, message delivery, workers, traces and the supervisor."""
