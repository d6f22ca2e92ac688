"""The batch: the state machine that starts the tasks of one stored plan, each as an ordinary Run.

machine      dispatches each event to its handler
submission   handles a SubmitBatch: opens its round, detects edits and stores its plan
execution    starts tasks, records how they ended, and ends the batch
prefetch     has spare worktrees prepared for the next tasks, and releases them in the end
context      the state, and the exchanges with the journal, the gateway and fences

The remaining modules send no messages:

schedule     the dependency graph of the unfinished tasks
reruns       what a submission does with each task's current attempt
runs         the Run of an attempt
"""
