"""Loops that wait, where a kernel's own event loop, output and progress bar are involved."""

import pytest

from tests.inprocess.test_waiting import (  # noqa: F401
    server,
    test_a_body_awaits_through_a_client_that_an_earlier_cell_has_used,
    test_temporaries_output_and_logs_are_each_iterations_own_and_in_order,
    test_the_rest_of_a_cell_and_its_ordered_statements_may_await_too,
)


def test_an_interrupt_leaves_awaits_to_finish_on_the_kernels_loop(kernel):
    kernel.run("""
        import asyncio
        calls, gate = [], asyncio.Event()
        async def paid(n):
            calls.append(n)
            if n == 4: print("now")
            if n >= 4: await gate.wait()
            return -n
    """)
    cell = "out = []\nfor n in range(12):\n    out.append(await paid(n))"
    kernel.parallel(cell, "--io 3", raises="KeyboardInterrupt", on_stdout=lambda _: kernel.manager.interrupt_kernel())
    kernel.run("gate.set(); await asyncio.sleep(0.1); pm.last_job().resume()")
    kernel.run("assert out == [-n for n in range(12)] and calls == list(range(12))")


def test_displays_keep_their_order_and_the_bar_has_the_calls_in_flight(kernel):
    output = kernel.run("%%parallel --io 3\nfor n in range(3):\n    time.sleep(1.2 - n / 5)\n    display(n)")
    assert output.order[1:] == ["0", "1", "2"] and "3 in flight" in output.order[0]
    assert "in 3 threads" in output.displays[0]["text/plain"]


def test_a_client_that_keeps_a_loop_in_the_kernel_and_workers_that_wait_bring_the_advice(kernel, server):  # noqa: F811
    assert "--io" in kernel.parallel("got = [client.get('/?wait=0.3').text for _ in range(9)]").stderr
    assert "io=" in kernel.run("pm.map(fetch, range(2))", raises="CannotSend").message
    assert "io=32" in kernel.run("pm.map(time.sleep, [0.3] * 16, workers=2)").displays[0]["text/plain"]


def test_a_body_awaits_on_a_loop_that_nest_asyncio_has_patched(new_kernel):
    pytest.importorskip("nest_asyncio")
    new_kernel.run("import asyncio, nest_asyncio; nest_asyncio.apply()")
    new_kernel.parallel("got = [await asyncio.sleep(0.01, n) for n in range(20)]", "--io 5")
    new_kernel.run("assert got == list(range(20)) == asyncio.run(asyncio.sleep(0, got))")


def test_cells_that_are_queued_behind_a_loop_that_awaits_run_in_order(kernel):
    kernel.run("import asyncio; order = []")
    cells = ["%%parallel --io 2\nfor n in range(4): order.append(await asyncio.sleep(0.2, n))"]
    requests = [kernel.client.execute(cell) for cell in [*cells, "order.append('b')", "order.append('c')"]]
    assert [kernel.client.get_shell_msg(timeout=30)["parent_header"]["msg_id"] for _ in requests] == requests
    kernel.run("assert order == [0, 1, 2, 3, 'b', 'c'], order")


@pytest.mark.parametrize("work", ["out.append(await step(n))", "out.append(await step(len(out)))"])
def test_a_timeout_around_a_loop_that_awaits_cancels_it_once(kernel, work):
    kernel.run("""
        import asyncio
        async def step(n):
            try: return await asyncio.sleep(600 * (n >= 2), n)
            finally: ended.append(n)
    """)
    cell = f"""
        out, ended = [], []
        try:
            async with asyncio.timeout(1):
                for n in range(3):
                    {work}
        except TimeoutError:
            out.append(await asyncio.sleep(0.05, "late"))
    """
    kernel.parallel(cell, "--io 3")
    kernel.run("assert out == [0, 1, 'late'] and sorted(ended) == [0, 1, 2], (out, ended)")
