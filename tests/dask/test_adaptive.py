"""To Dask, a job looks like work."""

import pytest

from parallel_magics.backends.dask.presence import Backlog, waiting_tasks

ADAPTIVE = """
    import distributed
    cluster = distributed.LocalCluster(
        n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"idle_timeout": "4s"},
    )
    cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=2)
    client = distributed.Client(cluster)
"""


@pytest.mark.parametrize(
    ("items", "seconds", "cores", "tasks"),
    [(0, 0, 0, 0), (1, 0.01, 0, 1), (100, 1.5, 2, 0), (100, 20, 2, 40), (3, 9000, 1, 30), (10**6, 10**6, 4, 160)],
)
def test_tasks_ask_for_no_more_cores_than_could_be_used(items, seconds, cores, tasks):
    assert waiting_tasks(Backlog(items=items, seconds=seconds), cores) == tasks


def test_a_cluster_grows_from_zero_for_a_job_longer_than_its_idle_timeout_and_shrinks_again(new_kernel):
    output = new_kernel.run(
        ADAPTIVE
        + """
    def work(n):
        with open("runs", "a") as runs: print(n, file=runs)
        open(f"at{os.getpid()}", "w").close()
        while n >= 2 and sum(name.startswith("at") for name in os.listdir()) < 2: time.sleep(0.05)
        return time.sleep(1) or n
    assert pm.map(work, range(14), pool=client) == sorted(map(int, open("runs"))) == list(range(14))
    cluster.scheduler.idle_timeout = None  # a busy machine takes longer than that to retire workers
    while cluster.scheduler.workers: time.sleep(0.05)
    assert cluster.scheduler.status.name == "running"
    cluster.scheduler.idle_timeout = 1
    while cluster.scheduler.status.name == "running": time.sleep(0.05)
    """
    )
    assert "was lost" not in output.stderr and "broadcast" not in output.stderr


def test_the_users_own_tasks_run_during_a_job_and_the_client_closes_quietly(new_kernel):
    output = new_kernel.run("""
        import distributed
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        client = distributed.Client(n_workers=1, threads_per_worker=1, **local)
        items = (client.submit(abs, -n).result(timeout=30) for n in range(8))
        assert pm.map(lambda n: time.sleep(0.2) or n, items, pool=client) == list(range(8))
        client.close()
    """)
    assert "parallel" not in output.stderr and "broadcast" not in output.stderr  # Dask may log a heartbeat of its own
