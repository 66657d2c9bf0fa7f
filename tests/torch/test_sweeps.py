"""Training runs with torch and fastai, as people write their sweeps."""

from tests.support.serial import compare


def test_seeded_runs_with_one_checkpoint_and_the_last_loss(kernel):
    setup = """
        import copy, torch
        X = torch.linspace(-1, 1, 32).reshape(8, 4)
        def train(model, n):
            work(n)
            loss = model(X[torch.randperm(8)[:4]]).square().mean()
            loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            return loss
        def best_of(model):
            torch.save(model.state_dict(), "checkpoint.pt")
            time.sleep(0.02)
            return torch.load("checkpoint.pt")["bias"].item()
    """
    cell = """
        biases = []
        for n in range(6):
            torch.manual_seed(n)
            model = torch.nn.Linear(4, 1)
            loss = train(model, n)
            biases.append(best_of(model))
        os.remove("checkpoint.pt")
    """
    compare(kernel, setup, cell, "biases, loss.item(), torch.rand(1)")
    assert compare(kernel, setup, cell.replace("best_of(model)", "0").replace("os.remove", "str"), "loss.item()") == 0


def test_learners_are_fitted_in_workers_and_come_back_with_their_history(kernel):
    setup = """
        from fastai.tabular.all import *
        import time, warnings
        warnings.simplefilter("ignore", UserWarning)
        table = pd.DataFrame({"a": np.arange(48.0), "y": ["p", "q"] * 24})
    """
    cell = """
        learners = []
        for n, rate in enumerate([0.01, 0.1]):
            work(n)
            set_seed(n)
            loaders = TabularDataLoaders.from_df(table, y_names="y", cont_names=["a"], valid_idx=list(range(16)), bs=16)
            learner = tabular_learner(loaders, layers=[4])
            with learner.no_logging(), learner.no_bar():
                learner.fit_one_cycle(2, rate)
            learners.append(learner)
    """
    shown = "[np.round(each.recorder.values, 4).tolist() for each in learners]"
    assert compare(kernel, setup, cell, shown) == 0
