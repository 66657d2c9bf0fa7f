"""Workers that are spawned, as on macOS and Windows, inherit nothing. These are the tests that could tell."""

# ruff: noqa: F401
import pytest

from tests.inprocess.test_data import (
    test_arrays_of_every_layout_cross_both_ways,
    test_handles_that_only_read_are_reopened,
)
from tests.inprocess.test_definitions import (
    test_definition_gives_the_serial_answer,
    test_per_worker_builds_once_until_redefined,
)
from tests.inprocess.test_loops import (
    test_a_death_keeps_earlier_iterations,
    test_break_leaves_the_variables_as_python_does,
)
from tests.inprocess.test_maps import test_any_iterable_gives_the_serial_answer
from tests.kernel.test_output import (
    test_output_of_every_kind_comes_in_iteration_order,
    test_rich_displays_and_figures_arrive,
)
from tests.kernel.test_patches import test_patches_of_library_classes_reach_the_workers_and_leave_again
from tests.kernel.test_pool import (
    test_a_death_is_seen_though_a_child_holds_the_workers_pipes,
    test_a_process_that_died_while_idle_costs_nothing,
    test_a_script_needs_no_main_guard,
    test_a_warm_pool_follows_the_users_modules,
    test_an_interrupt_stops_the_job_and_the_pool_goes_on,
    test_workers_that_cannot_start_give_one_error,
)

pytestmark = pytest.mark.engines("spawn")
