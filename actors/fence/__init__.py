"""The fence: the state machine that serializes all requests and reports for one key.

It commits each decision to the journal before it acts on it.

machine      queues events and dispatches each to its handler
requests     handles client requests
reports      handles the reports of workers
execution    starts phases, and commits their changes
circuits     tells admission of outages, and stores the pauses that it reports
cancel       sets the fence, for a cancel or an expired limit
waiters      replies to clients, and notifies other fences and hooks
context      the state, and the journal round trips

The remaining modules are pure functions of records:

steps        the steps of a phase: their plan, instructions and results
follow_ups   the further turns of a phase: their prompts, their agents and their joint result
forks        what a new agent takes from the agent that it forks
outages      when to retry after an outage, and when to stop waiting
remote       the instruction and result of a phase on a joined host
phases       the stage table, and the completion of a phase
idempotency  builds a phase from a request, and detects repeats and conflicts
"""
