"""
One epoch of fine-tuning, without forgetting
============================================

``distilgpt2`` learns the language of Python's reference manual in one pass. The requirement is
that on each ordinary text, it stays within a KL divergence of 0.07 nats a token of the original
model. :class:`~skeverywhere.nn.PointwiseConstraint` sees each such text once. Its rival adds the
mean divergence to the loss, with a fixed weight. The results are in :ref:`one_epoch_measured`.

To fit a CPU, only the last feed-forward layer is trained, and the vocabulary is cut to the tokens
that occur. The ordinary texts are sampled from the original model. It needs the ``paper`` extra
and downloads the model from Hugging Face::

    python examples/benchmarks/one_epoch.py
"""

import argparse
import copy
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from tables import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from skeverywhere.nn import PointwiseConstraint

NAME = "distilbert/distilgpt2"
TOLERANCE = 0.07
WEIGHTS = [0, 0.2, 0.4, 0.8]
LENGTH, BATCH_SIZE, LEARNING_RATE = 16, 8, 3e-4


class Experiment:
    """The texts, as the hidden states that enter the last feed-forward layer."""

    def __init__(self, n_train, n_test, seed):
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        gpt = AutoModelForCausalLM.from_pretrained(NAME).eval().requires_grad_(False)
        self.block, self.norm, self.n_train = gpt.transformer.h[-1], gpt.transformer.ln_f, n_train
        torch.manual_seed(seed)
        n_texts = n_train + n_test

        lines = dict.fromkeys(
            " ".join(line.split()) for line in "".join(topics.values()).split("\n")
        )
        manual = torch.tensor(tokenizer.encode(" ".join(lines), verbose=False))
        manual = manual.unfold(0, LENGTH + 1, LENGTH + 1)
        manual = manual[torch.randperm(len(manual))[:n_texts]]
        start = torch.full((n_texts, 1), tokenizer.bos_token_id)
        ordinary = gpt.generate(
            start,
            attention_mask=torch.ones_like(start),
            do_sample=True,
            top_k=50,
            min_new_tokens=LENGTH,
            max_new_tokens=LENGTH,
            pad_token_id=tokenizer.eos_token_id,
        )
        vocabulary, tokens = torch.stack([manual, ordinary]).unique(return_inverse=True)
        self.head, self.targets = gpt.lm_head.weight[vocabulary], tokens[0, :, 1:]
        states = []
        with self.block.ln_2.register_forward_pre_hook(lambda _, x: states.append(x[0])):
            gpt.transformer(manual[:, :-1])
            gpt.transformer(ordinary[:, 1:])
        self.manual, self.ordinary = states
        self.original = self.log_proba(self.block.mlp, self.ordinary)

    def log_proba(self, layer, states):
        return (self.norm(states + layer(self.block.ln_2(states))) @ self.head.T).log_softmax(-1)

    def task_losses(self, layer, rows):
        log_proba = self.log_proba(layer, self.manual[rows])
        return -log_proba.gather(-1, self.targets[rows, :, None]).mean((1, 2))

    def drift(self, layer, rows):
        """Return KL(original ‖ tuned) for each text, in nats a token."""
        original, tuned = self.original[rows], self.log_proba(layer, self.ordinary[rows])
        return (original.exp() * (original - tuned)).sum(-1).mean(-1)

    def run(self, objective, seed):
        """Train for one epoch. Return each held-out text's task loss, and each one's drift."""
        layer = copy.deepcopy(self.block.mlp).requires_grad_(True)
        order = torch.randperm(self.n_train, generator=torch.Generator().manual_seed(seed))
        batches = order.split(BATCH_SIZE)
        optimizer = torch.optim.Adam(layer.parameters(), LEARNING_RATE, (0.8, 0.95), fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
        for rows in batches:
            objective(self.task_losses(layer, rows), partial(self.drift, layer, rows)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            held_out = slice(self.n_train, None)
            return self.task_losses(layer, held_out).numpy(), self.drift(layer, held_out).numpy()


def penalised(weight):
    return lambda losses, drift: losses.mean() + (weight and weight * drift().mean())


def constrained(tolerance, *, on_drift):
    constraint = PointwiseConstraint(None, tolerance)
    return lambda losses, drift: losses.mean() + constraint(drift() if on_drift else losses)


def summary(losses, drift):
    return losses.mean(), 100 * np.mean(drift > TOLERANCE), drift.max()


def compare(experiment, seed):
    """Return each method's summary, and the violations where the task's own loss is bounded."""
    runs = [experiment.run(penalised(weight), seed) for weight in WEIGHTS]
    penalties = np.array([summary(*run) for run in runs])
    ours = summary(*experiment.run(constrained(TOLERANCE, on_drift=True), seed))
    by_loss = penalties[penalties[:, 0].argsort()]
    rows = {f"penalty {w}" if w else "neither": p for w, p in zip(WEIGHTS, penalties, strict=True)}
    rows["constraint"] = ours
    rows["penalty at that loss"] = [np.interp(ours[0], by_loss[:, 0], each) for each in by_loss.T]
    limit = float(np.quantile(runs[0][0], 0.65))
    own, _ = experiment.run(constrained(limit, on_drift=False), seed)
    return rows, [100 * np.mean(losses > limit) for losses in (runs[0][0], own)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 for one epoch.")
    parser.add_argument("--quick", action="store_true", help="a smoke test: few texts")
    n_train, n_test, n_orders = (16, 8, 1) if parser.parse_args().quick else (384, 256, 3)
    experiment = Experiment(n_train, n_test, seed=0)
    runs, own = zip(*(compare(experiment, seed) for seed in range(1, n_orders + 1)), strict=True)
    table = []
    for name in runs[0]:
        losses, rates, worst = np.array([run[name] for run in runs]).T
        table.append(
            {
                "method": name,
                "task loss": f"{losses.mean():.4f}",
                "violated": f"{rates.mean():.1f}% ({rates.min():.1f} to {rates.max():.1f})",
                "worst drift": f"{worst.mean():.3f}",
            }
        )
    print_table(f"{n_test} held-out texts of each kind, over {n_orders} orders of training", table)
    without, under = np.mean(own, axis=0)
    print(f"A bound on the task's own loss: {under:.1f}% violate, and {without:.1f}% without it.")
