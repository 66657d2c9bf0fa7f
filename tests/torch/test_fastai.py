"""fastai's loaders, watched and on our workers."""

import subprocess
import sys

import pytest

from tests.torch.test_watching import SEEN

SETUP = """
    from fastai.vision.all import *
    from sklearn.datasets import load_digits
    import time, warnings
    warnings.simplefilter("ignore")
    digits = load_digits()
    def picture(i): return PILImageBW.create((digits.images[i] * 15).astype("u1"))
    def label(i): return digits.target[i]
    def loaders(**more):
        block = DataBlock((ImageBlock(PILImageBW), CategoryBlock), get_x=picture, get_y=label, **more)
        return block.dataloaders(list(range(400)), bs=32, num_workers=2, device="cpu")
"""


@pytest.fixture
def kernel(kernel):
    kernel.run(SETUP)
    kernel.run(SEEN)
    return kernel


def test_a_learner_ends_with_the_same_weights_and_exports_without_us(kernel, tmp_path):
    output = kernel.run("""
        def train(wrap):
            global dls
            set_seed(1)
            dls = wrap(loaders(item_tfms=RandomResizedCrop(8, min_scale=0.8), batch_tfms=Brightness()))
            model = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))
            learn = Learner(dls, model, loss_func=CrossEntropyLossFlat())
            with learn.no_bar(), learn.no_logging():
                learn.fit(2)
                results = [*model.parameters(), learn.get_preds()[0], learn.get_preds(dl=dls.test_dl([5, 6]))[0]]
            return learn, [each.tolist() for each in results]
        stock = train(noop)[1]
        assert seen("dls.train")["samples"] == 320 and seen("dls.valid")["kind"] == "fastai"
        with __import__("unittest.mock").mock.patch("os.fork", None):
            learn, ours = train(pm.loader)
        assert ours == stock and type(dls) is DataLoaders and seen("dls.train")["ours"]
        dls.show_batch(max_n=2)
        learn.export("model.pkl")
    """)
    assert any("image/png" in each for each in output.displays)
    script = "from fastai.vision.all import *\n"
    script += "print(load_learner('model.pkl').predict(3)[0], 'parallel_magics' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith(" False\n"), done.stderr


def test_notebook_types_transforms_and_patches(kernel):
    kernel.run("""
        class Negative(PILImageBW): pass
        @ToTensor
        def encodes(self, o: Negative): return TensorImage(255 - image2tensor(o))
        @patch
        def doubled(self: TensorImage): return self // 2 * 2
        class Pair(fastuple):
            @classmethod
            def create(cls, i): return cls(Negative(picture(i)), picture(i))
        class Noise(Transform):
            order = 20
            def encodes(self, x: TensorImage): return x.doubled() + torch.randint(0, 2, x.shape, dtype=x.dtype)
        def epochs(wrap):
            set_seed(7)
            block = DataBlock((TransformBlock(Pair.create), CategoryBlock), get_y=label, item_tfms=Noise())
            dls = wrap(block.dataloaders(list(range(40)), bs=4, num_workers=2))
            return [[(type(t), t.tolist()) for t in (*x, y)] + [type(x)] for _ in range(2) for x, y in dls.train]
        assert epochs(pm.loader) == epochs(noop)
    """)


def test_errors_streams_and_after_batch(kernel):
    kernel.run("from fastai.data.load import DataLoader\ndef share(i):\n    return 1 // (i - 77)")
    code = "list(pm.loader(DataLoader(list(range(99)), bs=4, num_workers=2, after_item=share)))"
    traceback = kernel.run(code, raises="ZeroDivisionError").traceback
    assert "sample 77" in traceback and "return 1 // (i - 77)" in traceback
    told = kernel.run("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(range(16))
        assert len(list(pm.loader(DataLoader(Stream(), bs=4, num_workers=2)))) == 8
        slow = DataLoader(list(range(40)), bs=4, after_batch=lambda batch: time.sleep(0.1) or batch)
        list(slow)
        assert seen("slow")["verdict"] == "loader-bound" and "after_batch" in seen("slow")["advice"]
    """).stderr
    assert "Stream.__iter__" in told


def test_diagnose_names_transforms_and_lost_samples(kernel):
    kernel.run("""
        class Slow(Transform):
            def encodes(self, x: PILImageBW): return time.sleep(0.005) or x
        dls = loaders(item_tfms=Slow())
        state = dls.train.rng.getstate()
        report = pm.diagnose(dls, seconds=6)
        assert next(iter(report.steps)) == "Slow" and dls.train.rng.getstate() == state and not report.failed, report
    """)
    output = kernel.run("""
        class Late(Transform):
            def encodes(self, x: TensorImageBW): return time.sleep(0.8) or x
        report = pm.diagnose(loaders(batch_tfms=Late()), seconds=8)
        assert next(iter(report.steps)) == "after_batch" and "Most of that time is after_batch" in str(report), report
        assert pm.snapshot()["jobs"] == []
    """)
    assert any("trying it with 2 workers" in each["text/plain"] for each in output.updates)
    kernel.run("""
        class Stream(torch.utils.data.IterableDataset):
            def __len__(self): return 32
            def __iter__(self): return iter(range(32))
        report = pm.diagnose(DataLoader(Stream(), bs=4, num_workers=2), seconds=6)
        assert "16 duplicated, 16 missing" in " ".join(str(report).split()), report
    """)


def test_a_learner_that_is_fitted_in_the_background_trains_the_notebooks_own_model(kernel):
    kernel.run("""
        from fastai.basics import *
        from fastai.test_utils import synth_learner
        learn = synth_learner()
        model, before = learn.model, learn.model.a.item()
    """)
    kernel.run("%%parallel --background\nlearn.fit(1)")
    told = kernel.run("assert model.a.item() != before and model is learn.model and learn.recorder.values").stderr
    assert "could not" not in told
