"""The sandbox. It is imported lazily, so unconfined work never loads it.

In the daemon, `plan` turns a Confinement into a SandboxSpec. In the keeper, `running` starts it.
"""
