"""Pinning, against a stand-in for NVML, since there may be no GPU."""

from tests.support import STAND_IN

FAKE_NVML = """
    import json
    def install(*models):
        with open("nvml.json", "w") as file:
            json.dump([{"uuid": f"GPU-{n}f", "name": model} for n, model in enumerate(models)], file)
    install("A", "A", "A")
    os.environ["STAND_IN_NVML"] = os.path.abspath("nvml.json")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    class Early:
        def __reduce__(self): return os.getenv, ("CUDA_VISIBLE_DEVICES",)
    early = Early()
    def pins(**options):
        def look(_):
            me = pm.current_worker()
            io.FileIO(f"{me.index}.met", "a").close()
            while sum(name.endswith(".met") for name in os.listdir()) < me.count: time.sleep(0.01)
            assert early == os.environ.get("CUDA_VISIBLE_DEVICES")
            return me.index, me.gpu, early
        found = sorted(set(pm.map(look, range(4), chunk=1, **options)))
        for index, _, _ in found: os.remove(f"{index}.met")
        return [pin[1:] for pin in found]
"""


def test_workers_are_pinned_in_turn_within_the_inherited_devices(new_kernel):
    new_kernel.run(f"sys.path.insert(0, {str(STAND_IN)!r})")
    new_kernel.run(FAKE_NVML)
    new_kernel.run("""
        assert pins(gpus="all") == [(0, "GPU-0f"), (1, "GPU-1f"), (2, "GPU-2f")]
        assert pins(gpus=[2, 1], workers=3) == [(2, "GPU-2f"), (1, "GPU-1f"), (2, "GPU-2f")]
        assert pins(workers=1) == [(None, None)]
        os.environ["CUDA_VISIBLE_DEVICES"] = "2, GPU-0,MIG-7,9,1"
        assert pins(gpus="all") == [(0, "GPU-2f"), (1, "GPU-0f"), (2, "MIG-7")]
        install("a faster one", "A", "A")
        assert pins(gpus=0) == [(0, "2")]
        with pm.Pool(gpus="1") as pool: assert pins(pool=pool) == [(1, "GPU-0f")]
    """)
    assert "GPU 1" in new_kernel.run("%workers restart --gpus 1\nassert pins() == [(1, 'GPU-0f')]").stdout
    message = new_kernel.run("%parallel --gpus 0,3 [x for x in 'a']", raises="ParallelError").message
    assert "There is no GPU 3: the kernel sees GPUs 0 to 2, with CUDA_VISIBLE_DEVICES=" in message


def test_asking_for_a_gpu_that_is_not_there_is_a_clear_error(new_kernel):
    new_kernel.run("os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    for code in ("pm.map(abs, [1], gpus='all')", "pm.Pool(gpus=[0])", "%workers start --gpus 0"):
        assert "No GPU is available" in new_kernel.run(code, raises="ParallelError").message
    new_kernel.run("assert pm.map(abs, [-1]) == [1]")


def test_a_card_that_we_may_not_open_is_not_counted(new_kernel):
    new_kernel.run(f"sys.path.insert(0, {str(STAND_IN)!r})")
    new_kernel.run(FAKE_NVML)
    new_kernel.run("""
        with open("nvml.json", "w") as file: json.dump([{"forbidden": True}, {"uuid": "GPU-1f", "name": "A"}], file)
        assert pins(gpus="all") == [(0, "GPU-1f")]
    """)


def test_the_other_processes_on_a_gpu_are_listed_with_their_notebooks(new_kernel):
    new_kernel.run(f"sys.path.insert(0, {str(STAND_IN)!r})")
    new_kernel.run("""
        import json, psutil, subprocess
        from parallel_magics import system
        from parallel_magics.server.view import name_notebooks
        system.machine.in_container = lambda: False  # there, only a process that has opened a real GPU is named
        neighbour, stranger = (subprocess.Popen(["sleep", "60"]) for _ in range(2))
        used = [[os.getpid(), 1 << 20], [neighbour.pid, 2 << 20], [stranger.pid, 3 << 20]]
        with open("nvml.json", "w") as file:
            json.dump([{"uuid": "GPU-0f", "name": "A", "used": 6 << 20, "total": 1 << 30, "compute": used}], file)
        os.environ["STAND_IN_NVML"] = os.path.abspath("nvml.json")
        name_notebooks(snapshot := pm.snapshot(), {neighbour.pid: "other.ipynb"})
        neighbour.kill(), stranger.kill()
        listed = [(each["name"], each["notebook"], each["memory_bytes"]) for each in snapshot["gpus"][0]["others"]]
        assert listed == [("sleep", None, 3 << 20), ("sleep", "other.ipynb", 2 << 20)], listed
    """)
