"""Agents as Temporal activities. Workflows call `run_agent`, and docs/temporal.md has the rest."""

from corral.temporal.workflows import run_agent

__all__ = ["run_agent"]
