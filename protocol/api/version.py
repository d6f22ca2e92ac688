"""This build's release, protocol version and features."""

RELEASE = "0.2.0"

# Changes only when a request or a reply changes its meaning. Additions are features.
PROTOCOL = 1
FEATURES = (
    "operations",
    "agents",
    "events",
    "leases",
    "children",
    "permissions",
    "spending",
    "driving",
    "groups",
    "changes",
    "workspaces",
    "hub",
    "caller_limits",
    "safe_defaults",
    "unattended",
    "sandbox",
    "merging",
    "batches",
)
