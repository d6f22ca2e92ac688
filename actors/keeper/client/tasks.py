"""Tasks on the event loop, written as generators that yield a delay in seconds."""

from collections.abc import Generator, Iterator

from corral.actors.runtime.interfaces import ActorContext

TaskSteps = Generator[float]


def generate_backoff_delays(initial_s: float = 0.001, max_s: float = 0.1) -> Iterator[float]:
    while True:
        yield initial_s
        initial_s = min(2 * initial_s, max_s)


class GeneratorTask:
    """Runs one generator at a time. `start` runs it synchronously up to its first yield."""

    def __init__(self, context: ActorContext) -> None:
        self._context = context
        self._steps: TaskSteps | None = None

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def start(self, steps: TaskSteps) -> None:
        self._steps = steps
        self._advance(steps)

    def cancel(self) -> None:
        self._steps = None

    def _advance(self, steps: TaskSteps) -> None:
        if steps is not self._steps:
            return
        delay_s = next(steps, None)
        if delay_s is not None:
            self._context.call_at(self._context.clock.now() + delay_s, lambda: self._advance(steps))
        elif steps is self._steps:
            self._steps = None
