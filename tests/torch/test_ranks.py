"""`%%parallel --ranks` and `pm.launch`, on the CPU with gloo."""

import random
import textwrap

import pytest

SETUP = """
    import copy, psutil, threading, torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    torch.manual_seed(0)
    X = torch.randn(32, 4); y = X.sum(1, keepdim=True)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    def alone(steps, make=lambda twin: torch.optim.Adam(twin.parameters(), lr=0.1), start=copy.deepcopy(model)):
        plain = make(twin := copy.deepcopy(start))
        for _ in range(steps):
            plain.zero_grad(); ((twin(X) - y) ** 2).mean().backward(); plain.step()
        return twin.weight
    sockets = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections  # Colab's is older
    def traces():
        family = psutil.Process().children(recursive=True)
        ports = [each.laddr for process in family if process.is_running() for each in sockets(process)]
        folders = os.listdir(sys.modules["parallel_magics.pool.pages"].board.folder)
        return ports + [name for name in folders if "ranks" in name]
    def until(condition):
        deadline = time.time() + 100
        while True:
            try:
                if found := condition(): return found
            except psutil.Error: pass
            assert time.time() < deadline
            time.sleep(0.05)
    def meanwhile(condition):
        seen = []
        def look():
            try: seen.append(until(condition))
            finally: io.FileIO("go", "w").close()
        threading.Thread(target=look).start()
        return seen
"""


@pytest.fixture
def notebook(kernel):
    kernel.run(SETUP)
    return kernel


def ranks(notebook, body, options="", **checks):
    return notebook.run(f"%%parallel --ranks 2 {options}\n{textwrap.dedent(body).strip()}", **checks)


TRAIN = """
    model = DistributedDataParallel(model)
    loader = DataLoader(data := TensorDataset(X, y), batch_size=16, sampler=DistributedSampler(data))
    for epoch in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = ((model(inputs) - targets) ** 2).mean()
            loss.backward(); optimizer.step()
    print("rank", dist.get_rank())
    __import__("warnings").warn("from both")
    epoch
"""


def test_two_ranks_end_with_the_weights_of_one_process_and_a_second_cell_goes_on(notebook):
    notebook.run("original = model")
    output = ranks(notebook, TRAIN)
    assert (output.value, output.stdout, output.stderr.count("UserWarning: from both")) == ("2", "rank 0\n", 1)
    assert "ranks' group: `loader`" in output.stderr and "of its own" not in output.stderr
    ranks(notebook, TRAIN, "--background")
    notebook.run("assert model is original and torch.allclose(model.weight, alone(6), atol=1e-5) and loss.ndim == 0")
    notebook.run("assert not dist.is_initialized() and not traces() and 'RANK' not in os.environ")


def test_code_for_torchrun_finds_its_variables_and_opens_only_loopback_sockets(notebook):
    notebook.run("""
        from torch.distributed import init_process_group
        def main(offset):
            found = []
            for _ in range(2):
                init_process_group("gloo", "tcp://localhost:12355", rank=int(os.environ["RANK"]), world_size=3)
                dist.all_reduce(value := torch.tensor([dist.get_rank() + offset]))
                found += [each.laddr.ip for each in sockets(psutil.Process(), "tcp")]
                dist.barrier(), dist.destroy_process_group()
            return os.environ["LOCAL_RANK"], value.item(), set(found), pm.current_worker().index
        assert pm.launch(main, 10, ranks=3) == [(str(n), 33, {"127.0.0.1"}, n) for n in range(3)]
    """)
    assert "--gpus" in ranks(notebook, "dist.init_process_group('nccl')", raises="ParallelError").message


def test_accelerate_and_the_trainer_find_the_group(notebook):
    notebook.run("from accelerate import Accelerator\nfrom transformers import Trainer, TrainingArguments")
    cell = """
        accelerator = Accelerator()
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(TensorDataset(X, y), batch_size=16))
        for _ in range(3):
            for inputs, targets in loader:
                optimizer.zero_grad(); accelerator.backward(((model(inputs) - targets) ** 2).mean()); optimizer.step()
    """
    assert "`accelerator`, `loader`" in ranks(notebook, cell).stderr
    notebook.run("assert type(optimizer) is torch.optim.Adam and torch.allclose(model.weight, alone(3), atol=1e-5)")
    notebook.run("""
        class Regression(torch.nn.Linear):
            def forward(self, x, labels): return {"loss": ((super().forward(x) - labels) ** 2).mean()}
        net = Regression(4, 1)
        start = torch.nn.Linear(4, 1); start.load_state_dict(net.state_dict())
        def train(net):
            settings = TrainingArguments(
                "out", per_device_train_batch_size=16, max_steps=3, learning_rate=0.1, optim="sgd", max_grad_norm=0,
                lr_scheduler_type="constant", save_strategy="no", report_to=[], disable_tqdm=True,
            )
            Trainer(net, settings, train_dataset=[{"x": a, "labels": b} for a, b in zip(X, y)]).train()
            return settings.world_size
        assert pm.launch(train, net, ranks=2) == [2, 2]
        expected = alone(3, lambda twin: torch.optim.SGD(twin.parameters(), 0.1), start)
        assert torch.allclose(net.weight, expected, atol=1e-5)
        accelerator = Accelerator()
    """)
    assert "train alone" in ranks(notebook, "accelerator.prepare(model)", raises="ParallelError").message


def test_ranks_save_the_notebooks_classes_and_keep_logs_of_their_own(notebook):
    notebook.run("import logging\nclass Net(torch.nn.Linear): pass\nnet = Net(4, 1)\nlogging.root.handlers.clear()")
    notebook.run("scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    cell = """
        logging.basicConfig(filename=f"{dist.get_rank()}.log", level=logging.INFO)
        logging.info("begun"), dist.barrier(), torch.save(net, f"{dist.get_rank()}.pt")
        optimizer.step(), scheduler.step();
    """
    assert not ranks(notebook, cell).stderr
    notebook.run("assert 'begun' in open('1.log').read() and type(torch.load('1.pt', weights_only=False)) is Net")


def test_ranks_that_train_with_no_exchange_are_told(notebook):
    assert "trains a model of its own" in ranks(notebook, "model(X).sum().backward(); optimizer.step()").stderr


def test_a_failure_names_its_rank_opens_in_the_debugger_and_leaves_rank_0s_work(notebook):
    notebook.run("def check(shard):\n    secret = shard + 41\n    if shard: raise ValueError('bad shard')")
    error = ranks(notebook, "steps = 5\ndist.barrier()\ncheck(dist.get_rank())\ndist.barrier()", raises="ValueError")
    assert "rank 1" in error.traceback and "parallel_magics/" not in error.traceback
    assert "42" in notebook.run("%debug", typed=["p secret", "q"]).stdout
    notebook.run("assert steps == 5\nuntil(lambda: not traces())")


def test_a_timeout_and_an_interrupt_end_all_ranks(notebook):
    cell = "steps = 1\nif dist.get_rank():\n    time.sleep(600)\nprint('waits', flush=True)\ndist.barrier()"
    message = ranks(notebook, cell, "--timeout 2", raises="ItemTimeout").message
    assert "rank 1 ran past" in message and "time.sleep(600)" in message
    notebook.run("del steps")
    ranks(
        notebook,
        cell,
        raises="KeyboardInterrupt",
        on_stdout=lambda text: text == "waits\n" and notebook.manager.interrupt_kernel(),
    )
    notebook.run("assert steps == 1 and pm.launch(dist.get_rank, ranks=2) == [0, 1]")


def test_ranks_that_wait_name_the_one_that_is_elsewhere(notebook):
    notebook.run("""
        from unittest import mock
        (sooner := mock.patch("parallel_magics.dedicated.collectives.STUCK_SECONDS", 1)).start()
        def look():
            snapshot = pm.snapshot()
            waits = [row["waits"] for row in snapshot["workers"] if row["role"] == "rank"]
            return waits == [True, False] and [each["text"] for each in snapshot["findings"] if each["kind"] == "ranks"]
        seen = meanwhile(look)
    """)
    ranks(notebook, "while dist.get_rank() and not os.path.exists('go'): time.sleep(0.05)\ndist.barrier()")
    [text] = eval(notebook.run("seen[0]").value)
    assert "Rank 0 waits at `dist.barrier()`" in text and "Rank 1 is elsewhere, at `while dist" in text
    assert "rank 1 has finished" in ranks(notebook, "dist.get_rank() or dist.barrier()", raises="ParallelError").message
    notebook.run("sooner.stop()")


@pytest.mark.parametrize(
    ("role", "launch"),
    [("rank", "pm.launch(train, True, ranks=2)"), ("pool", "pm.map(train, [False] * 2, workers=2, chunk=1)")],
)
def test_a_loader_inside_a_rank_or_a_worker_has_its_verdict_on_that_row(notebook, role, launch):
    notebook.run(f"""
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 64
            def __getitem__(self, n): return time.sleep(0.005) or n
        def train(is_rank):
            loader = DataLoader(Slow(), 4, sampler=DistributedSampler(Slow()) if is_rank else None)
            while not os.path.exists("go"): list(loader)
        def look():
            rows = [row["loaders"] for row in pm.snapshot()["workers"] if row["role"] == "{role}"]
            return [each[0]["verdict"] for each in rows if each] == ["loader-bound"] * 2
        seen = meanwhile(look)
        {launch}
        assert seen
    """)


def test_pm_loader_works_inside_a_rank(notebook):
    notebook.run("""
        class Rows:
            def __len__(self): return 8
            def __getitem__(self, n): return n
        def shard():
            sampler = DistributedSampler(range(8), shuffle=False)
            loader = pm.loader(DataLoader(Rows(), 2, sampler=sampler, num_workers=1))
            return torch.cat(list(loader)).tolist()
        assert pm.launch(shard, ranks=2) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    """)


def test_a_rank_that_is_killed_at_any_moment_hangs_nothing_and_leaves_nothing(notebook):
    notebook.run("""
        def work():
            while True: dist.all_reduce(torch.ones(100))
        def kill(rank, seconds):
            def started():
                return [row["pid"] for row in pm.snapshot()["workers"] if row["role"] == "rank" and row["pid"]]
            pids[:] = until(lambda: len(found := started()) == 2 and found)
            time.sleep(seconds)
            os.kill(pids[rank], 9)
        pids = []
    """)
    rng = random.Random(0)
    for _ in range(8):
        rank, seconds = rng.randrange(2), rng.choice([0, 0.3]) * rng.random()
        cell = f"threading.Thread(target=kill, args=({rank}, {seconds})).start()\npm.launch(work, ranks=2)"
        assert f"rank {rank} was ended by SIGKILL" in notebook.run(cell, raises="WorkerDied").message
        notebook.run("until(lambda: not any(map(psutil.pid_exists, pids)) and not traces())")


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ("--ranks 0", "UsageError", "--ranks must be"),
        ("--ranks 2 --chunk 4", "UsageError", "--ranks cannot go with --chunk"),
        ("--ranks 2 -n 2", "UsageError", "--ranks cannot go with -n"),
        ("--ranks all", "ParallelError", "--ranks all is one rank for each GPU"),
    ],
)
def test_bad_options_are_refused_by_name(kernel, line, error, words):
    kernel.run("os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert words in kernel.run(f"%%parallel {line}\nran = 1", raises=error).message
    kernel.run("del os.environ['CUDA_VISIBLE_DEVICES']")


def test_too_few_gpus_and_no_torch_are_refused(kernel):
    """The machine has no GPU and has torch, so both answers are faked."""
    kernel.run("from unittest import mock\nfrom parallel_magics.worker.messages import Gpu")
    cell = "with mock.patch('{}', return_value={}):\n    pm.launch(print, ranks=2, gpus=0)"
    one_gpu = cell.format("parallel_magics.pool.gpus.resolve", "(Gpu(0, 'GPU-a'),)")
    assert "2 ranks on 1 GPU" in kernel.run(one_gpu, raises="ParallelError").message
    assert (
        "pip install torch" in kernel.run(cell.format("importlib.util.find_spec", None), raises="ParallelError").message
    )


def test_ranks_that_would_each_train_alone_are_told_so(notebook):
    step = "optimizer.zero_grad(); net(X).sum().backward(); optimizer.step();"
    assert "a model of its own" in ranks(notebook, f"net = model\n{step}").stderr
    assert not ranks(notebook, f"net = torch.nn.parallel.DistributedDataParallel(model)\n{step}").stderr
    cell = """
        from accelerate import PartialState
        os.environ.update(WORLD_SIZE="1", LOCAL_RANK="-1")
        PartialState(cpu=True);
    """
    assert "counted 1 of 2 ranks" in ranks(notebook, cell, raises="ParallelError").message
