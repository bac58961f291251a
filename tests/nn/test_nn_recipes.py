"""The manual's recipes for Hugging Face's Trainer and for Lightning, against a plain loop."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader

from skeverywhere.nn import IndexedDataset, PointwiseConstraint

SCRIPTS = Path(__file__).parents[2] / "doc" / "scripts"
TOKENS = torch.randint(1, 10, (12, 4), generator=torch.Generator().manual_seed(0))
LABELS = (TOKENS[:, 0] > 4).long()


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def make_constraint():
    return PointwiseConstraint(12, torch.linspace(0.2, 0.9, 12), warmup=12)


def plain_loop(logits, optimizer, n_epochs, batches):
    """Take one step an epoch, on the mean over the batches."""
    constraint = make_constraint()
    for _ in range(n_epochs):
        optimizer.zero_grad()
        for index in batches:
            losses = cross_entropy(logits(index), LABELS[index], reduction="none")
            ((losses.mean() + constraint(losses, index)) / len(batches)).backward()
        optimizer.step()
    assert constraint.dual_coef.unique().numel() > 3
    return constraint


def test_trainer(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers", minversion="5.27")
    recipe = runpy.run_path(f"{SCRIPTS}/with_trainer.py")["ConstrainedTrainer"]
    config = transformers.DistilBertConfig(
        vocab_size=10, dim=8, n_layers=1, n_heads=1, hidden_dim=8, max_position_embeddings=4
    )
    config.dropout = config.attention_dropout = config.seq_classif_dropout = 0.0
    model = transformers.DistilBertForSequenceClassification(config)
    rows = [{"input_ids": x, "labels": int(y)} for x, y in zip(TOKENS, LABELS, strict=True)]

    def train(checkpoint):
        args = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=5,
            per_device_train_batch_size=6,
            gradient_accumulation_steps=2,
            train_sampling_strategy="sequential",
            optim="sgd",
            learning_rate=0.5,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_steps=3,
            use_cpu=True,
            report_to="none",
        )
        trainer = recipe(copy.deepcopy(model), args, rows, make_constraint())
        trainer.train(checkpoint)
        return trainer

    whole, resumed = train(None), train(str(tmp_path / "checkpoint-3"))
    held_out = resumed.evaluate(rows)["eval_loss"]
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.5), torch.arange(12).split(6)
    expected = plain_loop(lambda index: model(TOKENS[index]).logits, optimizer, 5, batches)
    for trainer in whole, resumed:
        assert_close(trainer.constraint.state_dict(), expected.state_dict())
        assert_close(trainer.model.state_dict(), model.state_dict())
    assert held_out == pytest.approx(cross_entropy(model(TOKENS).logits, LABELS).item(), rel=1e-4)


def test_trainer_of_a_language_model(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    recipe = runpy.run_path(f"{SCRIPTS}/with_language_model.py")["CloseTrainer"]
    config = transformers.GPT2Config(
        vocab_size=10, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    original = transformers.GPT2LMHeadModel(config)
    mask = (torch.arange(4) < 2 + torch.arange(12)[:, None] % 3).long()
    texts = {"input_ids": TOKENS, "attention_mask": mask, "labels": TOKENS.where(mask > 0, -100)}
    rows = [{key: values[i] for key, values in texts.items()} for i in range(12)]
    args = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
    )
    model, constraint = copy.deepcopy(original), PointwiseConstraint(None, 1e-4)
    trainer = recipe(
        copy.deepcopy(original), args, original, copy.deepcopy(constraint), train_dataset=rows
    )
    trainer.train()
    trainer.evaluate(rows)

    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in torch.arange(12).reshape(3, 2, 2):
        optimizer.zero_grad()
        for index in step:
            batch = {key: values[index] for key, values in texts.items()}
            outputs, before = model(**batch), original(**batch).logits.log_softmax(-1)
            drift = (before.exp() * (before - outputs.logits.log_softmax(-1))).sum(-1)
            drift = (drift * mask[index]).sum(1) / mask[index].sum(1)
            ((outputs.loss + constraint(drift)) / 2).backward()
        optimizer.step()
    assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    logged = trainer.state.log_history[-1]
    assert (logged["rows_seen"], logged["violation_rate"]) == (12, 1)


# Lightning's own use of torch, and its advice on the machine's cores and GPUs.
@pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*many workers", "ignore:GPU available")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    recipe = runpy.run_path(f"{SCRIPTS}/with_lightning.py")["ConstrainedClassifier"]
    network = torch.nn.EmbeddingBag(10, 2)
    rows = [{"x": x, "y": y} for x, y in zip(TOKENS, LABELS, strict=True)]
    loader = DataLoader(IndexedDataset(rows, key="index"), batch_size=12, shuffle=True)

    def train(n_epochs, checkpoint):
        module = recipe(copy.deepcopy(network), make_constraint())
        trainer = lightning.Trainer(max_epochs=n_epochs, accelerator="cpu", barebones=True)
        trainer.fit(module, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module

    train(3, None)
    resumed = train(5, tmp_path / "last.ckpt")
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    expected = plain_loop(lambda index: network(TOKENS[index]), optimizer, 5, [torch.arange(12)])
    assert_close(resumed.constraint.state_dict(), expected.state_dict())
    assert_close(resumed.network.weight, network.weight)
