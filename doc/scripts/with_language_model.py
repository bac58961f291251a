import torch
from transformers import Trainer


class CloseTrainer(Trainer):
    """Fine-tunes a causal language model, with each text's KL from the original bounded."""

    loss_is_scaled_for_ga = False  # The loss is a mean over one batch.

    def __init__(self, model, args, original, constraint, **kwargs):
        super().__init__(model, args, **kwargs)
        self.original = original.to(args.device).eval().requires_grad_(False)
        self.constraint = constraint.to(args.device)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss
        if model.training:
            before = self.original(**inputs).logits.float().log_softmax(-1)
            after = outputs.logits.float().log_softmax(-1)
            drift = torch.nn.functional.kl_div(after, before, reduction="none", log_target=True)
            loss = loss + self.constraint(drift.sum(-1), mask=inputs["attention_mask"])
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args, **kwargs):
        super().log(logs | self.constraint.stats(), *args, **kwargs)
