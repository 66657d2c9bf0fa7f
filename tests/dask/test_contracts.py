"""Loops, maps, output, faults and resuming keep on a cluster what they promise on this machine."""

# ruff: noqa: F403
import pytest

from tests.inprocess.test_loops import *
from tests.inprocess.test_maps import *
from tests.inprocess.test_resume import *
from tests.kernel.test_faults import *
from tests.kernel.test_interrupts import *
from tests.kernel.test_output import *

pytestmark = pytest.mark.engines("dask")
