"""A fit that would run out of memory is refused first, with the remedy."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import skeverywhere as sk

# The cap leaves 1 GiB above the libraries and the data. Each fit would need several times that.
SCRIPT = """
import json, resource, warnings
import numpy as np
import skeverywhere as sk

warnings.simplefilter("error")
warnings.filterwarnings("ignore", "The number of unique classes")
X = np.random.default_rng(0).random((400_000, 50))
ids = np.arange(len(X))
shifts = {"up": sk.Monotonic([sk.Shift(column, 1.0) for column in range(20)])}
spread = {f"up{column}": sk.Monotonic(sk.Shift(column, 1.0)) for column in range(20)}
fits = {
    "ids": (sk.PointwiseConstrainedClassifier(), X[:30_000], ids[:30_000]),
    "logits": (sk.PointwiseConstrainedClassifier(), X, ids % 900),
    "shifts": (sk.PointwiseConstrainedRegressor(model="mlp", constraints=shifts), X, X[:, 0]),
    "constraints": (sk.PointwiseConstrainedRegressor(model="mlp", constraints=spread), X, X[:, 0]),
}
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

refusals = {}
for name, (model, rows, y) in fits.items():
    try:
        model.set_params(device="cpu").fit(rows, y)
    except ValueError as error:
        refusals[name] = str(error)
print(json.dumps(refusals))
"""


@pytest.fixture(scope="module")
def refusals():
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_each_oversized_fit_is_refused_with_its_cause_and_remedy(refusals):
    expected = {
        "ids": ("30,000 classes in 30,000 rows", "Pass the column of labels"),
        "logits": ("900 classes on 400,000 rows", "Merge rare classes, or use fewer rows"),
        "shifts": ("20 transforms need too much memory", "Use at most 13 over all constraints"),
        "constraints": ("20 transforms need too much memory", "or fewer rows"),
    }
    assert refusals.keys() == expected.keys()
    for name, (cause, remedy) in expected.items():
        assert cause in refusals[name]
        assert remedy in refusals[name]


class Thumbnails(torch.utils.data.Dataset):
    size = (2, 2)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full(self.size, float(index))


def test_a_datasets_own_size_attribute_is_not_a_count_of_entries():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 1))
    module = sk.Module(network, collate=torch.stack)
    model = sk.PointwiseConstrainedRegressor(None, model=module, solver="lbfgs", max_iter=30)
    predictions = model.fit(Thumbnails(), range(6)).predict(Thumbnails())
    assert predictions == pytest.approx(range(6), abs=0.01)
