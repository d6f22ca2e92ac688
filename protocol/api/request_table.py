"""Each request's route, hub permission, feature and reply type."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from corral.protocol.api import replies, requests
from corral.protocol.api.merge_options import MERGING, find_merge_option
from corral.protocol.api.safe_defaults import find_safety_requirement
from corral.protocol.api.sandbox_options import SANDBOX, find_sandbox_option
from corral.protocol.api.unattended import UNATTENDED, find_unattended_option

# The actor that the gateway sends a request to. `gateway` means that it replies by itself.
Route = Literal["gateway", "fence", "batch", "journal", "hub", "uplink", "shutdown"]
# What a member of a hub needs. No member has `own`, which is for the local socket only.
HubPermission = Literal["greet", "enrol", "read", "work", "own"]


class RequestSpec(Struct, frozen=True):
    route: Route
    permission: HubPermission
    feature: str | None  # that the daemon's Welcome must list. None: every release has the request
    reply_type: type[replies.Reply]


REQUEST_SPECS: dict[type, RequestSpec] = {
    requests.Hello: RequestSpec("gateway", "greet", None, replies.WelcomeReply),
    requests.Ping: RequestSpec("gateway", "greet", None, replies.PingReply),
    requests.Run: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.Create: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.SendPrompt: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.Control: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.CreateWorkspace: RequestSpec("fence", "work", "workspaces", replies.OperationReply),
    requests.ControlWorkspace: RequestSpec("fence", "work", "workspaces", replies.OperationReply),
    requests.Merge: RequestSpec("fence", "work", "merging", replies.OperationReply),
    requests.PushWorkspace: RequestSpec("fence", "work", "merging", replies.OperationReply),
    requests.RemoveWorkspace: RequestSpec("fence", "work", "merging", replies.OperationReply),
    requests.Group: RequestSpec("fence", "work", "groups", replies.OperationReply),
    requests.SubmitBatch: RequestSpec("batch", "work", "batches", replies.BatchReply),
    requests.ReadBatch: RequestSpec("batch", "read", "batches", replies.BatchReply),
    requests.Cancel: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.Resolve: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.Renew: RequestSpec("fence", "work", "operations", replies.OperationReply),
    requests.Wait: RequestSpec("fence", "read", "operations", replies.OperationReply),
    requests.Inspect: RequestSpec("fence", "read", "operations", replies.OperationReply),
    requests.ListOperations: RequestSpec(
        "journal", "read", "operations", replies.OperationListReply
    ),
    requests.ListAgents: RequestSpec("journal", "read", "agents", replies.AgentListReply),
    requests.AwaitChange: RequestSpec("journal", "read", "changes", replies.RevisionReply),
    requests.ShowAgent: RequestSpec("journal", "read", "agents", replies.AgentReply),
    requests.ReadEvents: RequestSpec("journal", "read", "events", replies.PageReply),
    requests.Permit: RequestSpec("journal", "work", "permissions", replies.AgentReply),
    requests.Drive: RequestSpec("journal", "work", "driving", replies.AgentReply),
    requests.ListSpending: RequestSpec("journal", "read", "spending", replies.SpendingReply),
    requests.ListWorkspaces: RequestSpec(
        "journal", "read", "workspaces", replies.WorkspaceListReply
    ),
    requests.InspectWorkspace: RequestSpec("journal", "read", "workspaces", replies.WorkspaceReply),
    requests.DiffWorkspace: RequestSpec("journal", "read", "workspaces", replies.DiffReply),
    requests.CompareWorkspaces: RequestSpec(
        "journal", "read", "merging", replies.WorkspaceListReply
    ),
    requests.Collect: RequestSpec("journal", "own", "safe_defaults", replies.CollectionReply),
    requests.GetMetrics: RequestSpec("journal", "own", None, replies.MetricsReply),
    requests.Listen: RequestSpec("hub", "own", "hub", replies.EndpointReply),
    requests.Invite: RequestSpec("hub", "own", "hub", replies.TokenReply),
    requests.ListMembers: RequestSpec("hub", "own", "hub", replies.MemberListReply),
    requests.Revoke: RequestSpec("hub", "own", "hub", replies.MemberReply),
    requests.Enroll: RequestSpec("hub", "enrol", "hub", replies.MemberReply),
    requests.Join: RequestSpec("uplink", "own", "hub", replies.MemberReply),
    requests.Leave: RequestSpec("uplink", "own", "hub", replies.MemberReply),
    requests.ShowMembership: RequestSpec("uplink", "own", "hub", replies.MemberReply),
    requests.Shutdown: RequestSpec("shutdown", "own", None, replies.ShutdownReply),
}


def get_required_features(request: requests.Request) -> list[str]:
    """Return the features that a daemon needs for `request` and for the options that it sets."""
    feature = REQUEST_SPECS[type(request)].feature
    features = [feature] if feature else []
    if isinstance(request, requests.Launch):
        if find_safety_requirement(request):
            features.append("safe_defaults")
        if request.limits.lease:
            features.append("leases")
        if request.parent:
            features.append("children")
        if find_unattended_option(request):
            features.append(UNATTENDED)
        if feature != MERGING and find_merge_option(request):
            features.append(MERGING)
    if find_sandbox_option(request):
        features.append(SANDBOX)
    if has_list_filter(request):
        features.append("batches")
    return features


def has_list_filter(request: requests.Request) -> bool:
    if isinstance(request, requests.ListAgents) and request.ids is not None:
        return True
    is_listing = isinstance(request, requests.ListAgents | requests.ListOperations)
    return is_listing and any(getattr(request, name) for name in ("batch", "result"))


def drop_list_limit(request: requests.Request) -> requests.Request:
    """For a daemon without "batches". `limit` only saves time, so no request needs it."""
    return replace(request, limit=None) if isinstance(request, requests.ListAgents) else request
