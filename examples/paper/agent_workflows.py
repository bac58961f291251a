"""
Figures 3 and 4: will this agent workflow solve this task?
==========================================================

Section V of the paper. A graph network reads a workflow and a coding task, and
predicts success. It is trained three ways: ordinarily, then with a hard and
with a clipped bound at the 0.75 quantile of the ordinary fit's losses::

    python examples/paper/agent_workflows.py FLORA-Bench --figure workflows.png

Download the folder from ``huggingface.co/datasets/YuanshuoZhang/FLORA-Bench``,
or give one JSONL file in the form that ``flora_bench.py`` describes. The
script needs the ``paper`` extra, and downloads ``all-MiniLM-L6-v2``. The
default settings suit a CPU, and ``--paper`` selects the paper's. ``--quick``
is a smoke test on made-up workflows.

**These results are from a stand-in, not from FLORA-Bench**, and neither
confirm nor refute the paper's. The loader follows FLORA-Bench's published
schema, but neither its files nor ``--paper`` have been run. The stand-in is
not distributed. It has 2,178 pairs of a workflow and a task, from recorded
runs of AFlow (Zhang et al.; ``github.com/bluehalk/AFlow``) on HumanEval (Chen
et al. 2021) and MBPP (Austin et al. 2021). A pair succeeds if three of five
runs passed. These are means and standard deviations over 5 seeds:

.. image:: /images/workflows.png
   :alt: Losses, multipliers and accuracy of the ordinary, hard and clipped
         fits. The last two nearly coincide.

====================== ============= ============= =============
measure                ordinary      hard          clipped
====================== ============= ============= =============
training worst-5% loss 1.85 ± 0.16   1.36 ± 0.21   1.40 ± 0.15
test worst-5% loss     2.49 ± 0.52   2.33 ± 0.50   2.25 ± 0.51
test loss              0.294 ± 0.098 0.287 ± 0.047 0.283 ± 0.049
test loss, HumanEval   0.207 ± 0.071 0.255 ± 0.051 0.244 ± 0.056
test rows violated, %  28.3 ± 2.9    37.9 ± 6.5    39.5 ± 8.7
test accuracy, %       89.1 ± 3.8    90.5 ± 1.2    90.3 ± 0.9
====================== ============= ============= =============

As in the paper, the bound shrinks the training tail. There is no clear gain on
the 218 test rows, where each task's majority label scores 89.0%, and one poor
seed widens the ordinary fit's spread. In so short a run the multipliers
average about 0.5, so clipping changes little. HumanEval is the easier source
here, unlike in FLORA-Bench, and does not gain.
"""

import argparse
import itertools
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import flora_bench
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch.nn.functional import dropout, normalize
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP, GCNConv, global_mean_pool

from skeverywhere import Adam, Module, PointwiseConstrainedClassifier

GAMMAS = {"ordinary": 0.0, "hard": np.inf, "clipped": 5.0}


@dataclass(frozen=True)
class Settings:
    width: int
    n_epochs: int
    n_seeds: int
    learning_rate: float
    batch_size: int
    warmup: int = 120


PAPER = Settings(
    width=2048, n_epochs=280, n_seeds=10, learning_rate=2e-5, batch_size=512
)
SMALL = Settings(
    width=64, n_epochs=60, n_seeds=5, learning_rate=2e-3, batch_size=128
)
QUICK = Settings(
    width=16,
    n_epochs=15,
    n_seeds=2,
    learning_rate=1e-2,
    batch_size=32,
    warmup=5,
)


# %%
# The network
# -----------
# FLORA-Bench's predictor, on frozen sentence embeddings. A row is a graph that
# also carries its task, and PyTorch Geometric's own collate function makes the
# batches.
class Predictor(torch.nn.Module):
    def __init__(self, n_inputs, width):
        super().__init__()
        self.first = GCNConv(n_inputs, width)
        self.second = GCNConv(width, width)
        self.task = MLP([n_inputs, width, width, width], norm=None)
        self.head = MLP([2 * width, width, width, 1], norm=None)

    def forward(self, batch):
        nodes = self.first(batch.x, batch.edge_index).relu()
        nodes = dropout(nodes, 0.5, self.training)
        nodes = self.second(nodes, batch.edge_index)
        workflow = normalize(global_mean_pool(nodes, batch.batch))
        task = normalize(self.task(batch.task))
        return self.head(torch.cat([workflow, task], dim=1))


def as_rows(runs, vectors):
    """Return a list of graphs, and their labels."""
    graphs = [
        Data(
            x=torch.from_numpy(np.stack([vectors[p] for p in run.prompts])),
            edge_index=torch.tensor(run.edges).long().reshape(-1, 2).T,
            task=torch.from_numpy(vectors[run.task])[None],
        )
        for run in runs
    ]
    return graphs, np.array([run.label for run in runs])


# %%
# Three fits for each seed
# ------------------------
def fit(train, validation, tolerance, gamma, settings, seed):
    n_inputs = train[0][0].num_node_features
    model = PointwiseConstrainedClassifier(
        tolerance,
        gamma,
        model=Module(
            partial(Predictor, n_inputs, settings.width), Batch.from_data_list
        ),
        alpha=5e-4,
        solver=Adam(
            settings.learning_rate,
            settings.batch_size,
            final_learning_rate=settings.learning_rate / 40,
            dual_step_size=0.1,
            warmup=settings.warmup,
            validation=validation,
            criterion="accuracy",
            finish=0,
        ),
        max_iter=settings.n_epochs,
        random_state=seed,
    )
    with warnings.catch_warnings():
        if gamma == np.inf:  # It leaves violations, as in the paper.
            warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(*train)


def row_losses(model, graphs, labels):
    return -model.predict_log_proba(graphs)[np.arange(len(labels)), labels]


def run_seed(splits, rows, settings, seed):
    """Yield results per row, for each method, on training and test rows."""
    train, validation, test = rows
    ordinary = fit(train, validation, None, 0.0, settings, seed)
    tolerance = float(
        np.quantile(row_losses(ordinary, *train), 0.75, method="inverted_cdf")
    )
    print(f"seed {seed}: tolerance {tolerance:.3f}", flush=True)
    for method, gamma in GAMMAS.items():
        model = ordinary
        if gamma:
            model = fit(train, validation, tolerance, gamma, settings, seed)
        for split, runs, data in (
            ("train", splits[0], train),
            ("test", splits[2], test),
        ):
            losses = row_losses(model, *data)
            multiplier = model.dual_coef_ if split == "train" else np.nan
            yield pd.DataFrame(
                {
                    "method": method,
                    "seed": seed,
                    "split": split,
                    "source": [run.source for run in runs],
                    "loss": losses,
                    "slack": losses - tolerance,
                    "accuracy, %": 100.0 * (losses < np.log(2)),
                    "violated, %": 100.0 * (losses > tolerance),
                    "multiplier": multiplier,
                }
            )


# %%
# The report
# ----------
def majority_accuracy(train, test):
    """The simplest rival predicts each task's usual training label."""
    labels = pd.Series(
        [run.label for run in train], index=[run.task for run in train]
    )
    rates = labels.groupby(level=0).mean()
    guesses = [rates.get(run.task, labels.mean()) >= 0.5 for run in test]
    return np.mean(np.equal(guesses, [run.label for run in test]))


def print_tables(results):
    def worst(losses):
        return losses.nlargest(int(np.ceil(0.05 * len(losses)))).mean()

    def spread(values):
        return f"{values.mean():.3f} ± {values.std():.3f}"

    keys = ["split", "source", "method"]
    both = pd.concat([results.assign(source="all"), results])
    groups = both.groupby([*keys, "seed"], sort=False)
    measures = ["loss", "accuracy, %", "violated, %", "multiplier"]
    per_seed = groups[measures].mean()
    per_seed.insert(1, "worst-5% loss", groups["loss"].agg(worst))
    table = per_seed.groupby(keys, sort=False).agg(spread)
    table = table.sort_index(level=["split", "source"], sort_remaining=False)
    print("Mean and standard deviation over seeds")
    print(table.replace("nan ± nan", "").to_string())
    test_loss = per_seed["loss"].xs("test").xs("all")
    print("Test loss by seed")
    print(test_loss.unstack(sort=False).round(3).to_string())


def draw(results):
    """Draw Figure 3 above Figure 4."""
    figure = plt.figure(figsize=(9, 5.8), layout="constrained")
    upper, lower = figure.subfigures(2)
    slacks = np.linspace(
        results["slack"].min(), results["slack"].quantile(0.995), 300
    )
    for ax, split in zip(
        upper.subplots(1, 2, sharey=True), ["train", "test"], strict=True
    ):
        in_split = results[results["split"] == split]
        for method, rows in in_split.groupby("method", sort=False):
            shares = [
                (s.to_numpy()[:, None] <= slacks).mean(0)
                for _, s in rows.groupby("seed")["slack"]
            ]
            mean = np.mean(shares, axis=0)
            deviation = np.std(shares, axis=0, ddof=1)
            ax.plot(slacks, mean, label=method)
            ax.fill_between(
                slacks, mean - deviation, mean + deviation, alpha=0.2
            )
        ax.axvline(0, color="0.5", linewidth=0.8)
        ax.set(
            title=split.capitalize(),
            xlabel="log loss − tolerance",
            ylim=(0, 1.02),
        )
    upper.axes[0].set_ylabel("share of rows at or below")
    upper.axes[0].legend(loc="lower right")

    counts, *panels = lower.subplots(1, 4)
    one_fit = results.query(
        "split == 'train' and method == 'ordinary' and seed == 0"
    )
    one_fit.groupby("source").size().plot.bar(
        ax=counts, color="0.6", rot=0, xlabel=""
    )
    counts.set_title("Training rows")
    measures = [
        ("train", "multiplier"),
        ("test", "loss"),
        ("test", "accuracy, %"),
    ]
    for ax, (split, measure) in zip(panels, measures, strict=True):
        rows = results[results["split"] == split]
        per_seed = (
            rows.groupby(["source", "method", "seed"])[measure]
            .mean()
            .unstack("method")
        )
        sources = per_seed[list(GAMMAS)].groupby("source")
        sources.mean().plot.bar(
            ax=ax, yerr=sources.std(), rot=0, xlabel="", legend=False
        )
        ax.set_title(f"{split.capitalize()} {measure}")
    return figure


def made_up_splits():
    """Chains of agents on small tasks. Longer chains solve harder tasks."""
    agents = [
        "Write the code.",
        "Review the code.",
        "Run the tests.",
        "Fix the errors.",
    ]
    topics = [
        "add two numbers",
        "reverse a list",
        "find primes",
        "parse a date",
        "solve a maze",
    ]
    forms = [
        "Write a function to {}.",
        'def solve(x):\n    """Use x to {}."""',
    ]
    runs = [
        flora_bench.Run(
            prompts=chain,
            edges=tuple(itertools.pairwise(range(length))),
            task=form.format(topic),
            label=int(length > difficulty),
        )
        for length in (1, 2, 3)
        for chain in itertools.permutations(agents, length)
        for difficulty, topic in enumerate(topics)
        for form in forms
    ]
    return [runs[::3], runs[1::9], runs[2::9]]


def main():
    parser = argparse.ArgumentParser(
        description="Figures 3 and 4 of the paper."
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "path", nargs="?", help="FLORA-Bench's folder, or one JSONL file"
    )
    source.add_argument(
        "--quick",
        action="store_true",
        help="a smoke test on made-up workflows",
    )
    parser.add_argument(
        "--paper", action="store_true", help="width 2048, 280 epochs, 10 seeds"
    )
    parser.add_argument(
        "--seeds", type=int, help="another number of seeds, at least 2"
    )
    parser.add_argument("--figure", type=Path, help="where to save the figure")
    cache = Path.home() / ".cache" / "skeverywhere"
    parser.add_argument(
        "--cache",
        type=Path,
        default=cache,
        help="where to keep the embeddings",
    )
    args = parser.parse_args()
    settings = PAPER if args.paper else QUICK if args.quick else SMALL
    if args.seeds is not None:
        settings = replace(settings, n_seeds=args.seeds)
    if settings.n_seeds < 2:
        parser.error("a standard deviation needs at least 2 seeds")
    if args.figure and not args.figure.parent.is_dir():
        parser.error(f"there is no folder {args.figure.parent} for the figure")
    try:
        splits = (
            made_up_splits()
            if args.quick
            else flora_bench.load_splits(args.path)
        )
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None

    texts = {
        text
        for runs in splits
        for run in runs
        for text in (run.task, *run.prompts)
    }
    vectors = flora_bench.embed(sorted(texts), args.cache)
    rows = [as_rows(runs, vectors) for runs in splits]
    print(settings)
    print("Training, validation and test rows:", [*map(len, splits)])
    results = pd.concat(
        table
        for seed in range(settings.n_seeds)
        for table in run_seed(splits, rows, settings, seed)
    )
    print_tables(results)
    accuracy = majority_accuracy(*splits[::2])
    print(f"Each task's majority label: test accuracy {accuracy:.1%}")
    figure = draw(results)
    if args.figure:
        figure.savefig(args.figure, dpi=90)


if __name__ == "__main__":
    main()
