"""What a user can do about a line that holds a loop back."""

import ast

from parallel_magics.loops.analysis.carried import OWN_GLOBAL
from parallel_magics.loops.analysis.usage import usage, walk_scope
from parallel_magics.loops.planning.plan import FORCED, Plan
from parallel_magics.loops.planning.steps import Step


def cure(step: Step, plan: Plan, waits: bool) -> str:
    """With `waits`, the step uses little CPU, and the job is not in threads."""
    reason = step.blocker
    name = reason.root or reason.variable
    if not name.isidentifier() or name.startswith("_pm_"):
        return "Give the slow work a line of its own, above the lines that must run in order."
    if plan.carried.get(name, "").startswith(FORCED):
        return f"Have the slow code return what it makes, and put that into `{name}` in the loop."
    if waits and "cannot be sent" in plan.carried.get(name, ""):
        return f"That line mostly waits. With --io 32, 32 items run at a time in threads, which share `{name}`."
    if OWN_GLOBAL in plan.carried.get(name, ""):
        return f"Pass that variable to `{name}` as an argument."
    if "may skip this line" in reason.why:
        return f"Move the slow work above the line that may skip it, if it can do without `{name}`."
    words = (
        f"If the slow work can do without the latest `{name}`, give it a copy from before the loop, under another name."
    )
    if _is_scratch(name, plan):
        words += f" If `{name}` is only scratch, --private {name} throws the loop's changes to it away."
    return words


def _is_scratch(name: str, plan: Plan) -> bool:
    """Whether `--private` would let its lines run in workers: it can be sent, and takes in no other carried value."""
    if not plan.carried.get(name, "").endswith("changes it") or name in plan.rebound:
        return False
    simple = [node for node in walk_scope(*plan.loop.body) if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr)]
    changing = [node for node in simple if f"line {node.lineno} changes it" == plan.carried[name]]
    gathers = any(isinstance(node, ast.Expr) and "append" in ast.unparse(node) for node in changing)
    return not gathers and all(usage(node).reads & plan.carried.keys() <= {name} for node in changing)
