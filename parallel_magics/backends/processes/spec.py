"""Builds the `JobSpec`, which describes a job to a pool's workers."""

from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.reporting import output
from parallel_magics.jobs.reporting.output import output_limit, shell
from parallel_magics.options import Options
from parallel_magics.pool.context import current_context
from parallel_magics.transfer.data_cache import data_cache
from parallel_magics.worker import resident
from parallel_magics.worker.messages import Checks, Entropy, JobSpec, Permission
from parallel_magics.worker.session import Task


def make_spec(
    task: Task,
    choice: PoolChoice,
    options: Options,
    *,
    entropy: Entropy,
    checks_changes: bool,
    may_be_eager: bool,
    permission: Permission = Permission.ANYTHING,
    checks: Checks | None = None,
) -> JobSpec:
    tolerant = options.errors == "continue" or options.retries > 0
    return JobSpec(
        task=task,
        context=current_context(),
        workers=choice.workers,
        threads=choice.threads,
        entropy=entropy,
        private=options.private,
        output_limit=output_limit(),
        factories=resident.living_factories(),
        trees=data_cache.numbers(),
        tolerant=tolerant,
        eager=may_be_eager and (tolerant or options.timeout is not None),
        holds_failures=options.errors == "raise" and (shell() is not None or output.is_relayed),
        checks_changes=checks_changes,
        permission=permission,
        checks=checks or Checks(),
    )
