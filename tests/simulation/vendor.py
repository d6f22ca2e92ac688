"""A model vendor with outages, and the record of each turn that its agents ran."""

from dataclasses import dataclass, field

from corral.protocol.api.errors import ErrorCode

OUTAGE_CODES = (ErrorCode.RATE_LIMITED, ErrorCode.OVERLOADED, ErrorCode.LOGIN_REFUSED)
MAX_OUTAGE_COUNT = 4  # per seed


@dataclass
class VendorOutage:
    http_status: int
    ends_at: float
    reset_at: float | None  # what the vendor announces, which may be wrong


@dataclass(eq=False)
class ModelTurn:
    """One prompt, as the agent that received it saw it. `tag` names the task."""

    tree: object
    conversation: list  # the turns that the model has acted on, in the agent's session
    request_id: int
    tag: str
    text: str
    started_at: float
    token_count: int = 0  # 0 until the model has acted
    stop_reason: str | None = None  # ACP's, or "outage"
    was_asked_to_stop: bool = False
    check: object = None  # the CheckTree that ran after it


@dataclass
class Vendor:
    simulation: object
    outage_probability: float  # that a model call begins an outage
    outages: dict = field(default_factory=dict)  # the latest, by provider and credential
    outage_count: int = 0

    def call_model(self, provider, credential):
        """Return the outage that fails this call, if any."""
        rng, now = self.simulation.rng, self.simulation.timeline.time
        outage = self.outages.get((provider, credential))
        if outage and now < outage.ends_at:
            return outage
        if self.outage_count == MAX_OUTAGE_COUNT or rng.random() >= self.outage_probability:
            return None
        self.outage_count += 1
        http_status = rng.choice([429, 429, 429, 529, 529, 401])
        duration_s = rng.choice([0, 0.3, 0.3, 2, 2, 8, 150])
        reset_at = now + duration_s * rng.choice([1, 1, 0.5, 3]) if http_status == 429 else None
        outage = VendorOutage(http_status, now + duration_s, reset_at)
        self.outages[provider, credential] = outage
        return outage
