import torch
from lightning import LightningModule


class ConstrainedClassifier(LightningModule):
    """Trains on batches of IndexedDataset(rows, key="index"), with entries "x" and "y"."""

    def __init__(self, network, constraint):
        super().__init__()
        self.network, self.constraint = network, constraint

    def training_step(self, batch):
        logits = self.network(batch["x"])
        losses = torch.nn.functional.cross_entropy(logits, batch["y"], reduction="none")
        return losses.mean() + self.constraint(losses, batch["index"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
