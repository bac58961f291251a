from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback

from skeverywhere.nn import IndexedDataset


class Checkpoints(TrainerCallback):
    """Keeps the multipliers in each of the trainer's checkpoints."""

    def __init__(self, constraint):
        self.constraint = constraint

    def file(self, args, state):
        return Path(args.output_dir, f"checkpoint-{state.global_step}", "constraint.pt")

    def on_save(self, args, state, control, **kwargs):
        if args.should_save:
            torch.save(self.constraint.state_dict(), self.file(args, state))

    def on_train_begin(self, args, state, control, **kwargs):
        if state.global_step:
            self.constraint.load_state_dict(torch.load(self.file(args, state), "cpu"))


class ConstrainedTrainer(Trainer):
    """Trains a classifier under a constraint on each row's log loss."""

    loss_is_scaled_for_ga = False  # The loss is a mean over one batch.

    def __init__(self, model, args, rows, constraint, **kwargs):
        args.remove_unused_columns = False  # The index must reach compute_loss.
        super().__init__(model, args, train_dataset=IndexedDataset(rows, key="index"), **kwargs)
        self.constraint = constraint.to(args.device)
        self.add_callback(Checkpoints(constraint))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, index = inputs.pop("labels"), inputs.pop("index", None)
        outputs = model(**inputs)
        losses = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="none")
        loss = losses.mean()
        if model.training:
            loss = loss + self.constraint(losses, index)
        return (loss, outputs) if return_outputs else loss
