"""Advice on what a user can do about an ordered statement that slows a loop down."""

from parallel_magics.loops.analysis.carried import OWN_GLOBAL
from parallel_magics.loops.planning.plan import FORCED, Plan
from parallel_magics.loops.planning.steps import Step


def cure(step: Step, plan: Plan, waits: bool) -> str:
    """Return one sentence of advice for a slow step.

    `waits` means that the step may use little CPU and the job is not in threads, so that `--io` could help.
    """
    reason = step.blocker
    name = reason.root or reason.variable
    if not name.isidentifier() or name.startswith("_pm_"):
        return "Give the slow work a line of its own, above the lines that must run in order."
    if plan.carried.get(name, "").startswith(FORCED):
        return f"Have the slow code return what it makes, and put that into `{name}` in the loop."
    if waits and "cannot be sent" in plan.carried.get(name, ""):
        return f"If that line mostly waits, add --io 32: 32 items then run at a time in threads, which share `{name}`."
    if OWN_GLOBAL in plan.carried.get(name, ""):
        return f"Pass that variable to `{name}` as an argument."
    if "may skip this line" in reason.why:
        return f"Move the slow work above the line that may skip it, if it can do without `{name}`."
    return f"Only if the slow work can do without the latest `{name}`: give it a copy from before the loop."
