"""Run the solvers on a pretend accelerator, and print how each fit compares with the CPU's.

Its tensors hold CPU data, and refuse what CUDA refuses: an operation that mixes devices, and a
conversion to NumPy. They also refuse what fails on MPS: a copy that does not wait and, except for
`newton`, `index_copy`. A backend cannot be unregistered, so this runs in a process of its own.
"""

import json
import pickle
import traceback

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from skeverywhere._solvers.training import batches, descent
from tests.device_cases import CASES, outputs

_setup_privateuseone_for_python_backend("pretend")
DEVICE, CPU = torch.device("pretend", 0), torch.device("cpu")
aten = torch.ops.aten

# CUDA takes these operations' indices, or their source, from the host.
MIXING = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host must wait for the results of these.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}
missing = set()
counts = {"operations": 0, "waits": 0, "waits_in_epochs": 0}


class Remote(torch.Tensor):
    """A tensor on the pretend device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        is_dense = held.layout == torch.strided
        placement = (held.stride(), held.storage_offset()) if is_dense else ()
        # A view of an ordinary tensor must be ordinary, even in inference mode.
        with torch.inference_mode(held.is_inference()):
            remote = torch.Tensor._make_wrapper_subclass(
                cls, held.shape, *placement, dtype=held.dtype, device=DEVICE
            )
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the pretend device was converted to NumPy.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **(kwargs or {}))


def run(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, Remote)]
    name = operation.overloadpacket
    if name in missing:
        raise NotImplementedError(f"The pretend device has no kernel for {name}.")
    writes_to_host = operation._schema.is_mutable and any(args[0] is t for t in on_host)
    if name not in MIXING and (writes_to_host or any(tensor.ndim for tensor in on_host)):
        raise RuntimeError(f"{operation} mixes the CPU and the pretend device.")
    if name in MIXING - {aten.copy_} and not isinstance(args[0], Remote):
        raise RuntimeError(f"{operation} indexes a CPU tensor from the pretend device.")
    leaves = kwargs.get("device") == CPU or writes_to_host
    counts["operations"] += 1
    counts["waits"] += leaves or name in WAITING

    if kwargs.get("device") is not None:
        kwargs["device"] = CPU
    originals = {id(t.held): t for t in tensors if isinstance(t, Remote)}
    args, kwargs = tree_map_only(Remote, lambda remote: remote.held, (args, kwargs))
    result = operation(*args, **kwargs)
    if leaves:
        return result

    def wrap(held):
        original = originals.get(id(held))
        return original if original is not None and original.shape == held.shape else Remote(held)

    return tree_map_only(torch.Tensor, wrap, result)


def copy_from(source, destination, non_blocking=False):
    assert not non_blocking
    return run(aten.copy_.default, destination, source)


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    library.impl(factory, lambda *a, _factory=factory, **k: run(_factory, *a, **k), "PrivateUse1")

run_epoch = descent.Descent.run_epoch


def watched_epoch(self):
    before = counts["waits"]
    run_epoch(self)
    counts["waits_in_epochs"] += counts["waits"] - before


def compare(case):
    model, X, y = case()
    expected = outputs(model.set_params(device="cpu").fit(X, y), X)
    counts.update(dict.fromkeys(counts, 0))
    stored = pickle.dumps(model.set_params(device="pretend").fit(X, y))
    return counts | {
        "difference": float(np.abs(outputs(pickle.loads(stored), X) - expected).max()),
        "status": model.certificate_.status,
        "device": model.device_,
        "stores_device_tensors": b"Remote" in stored,
    }


def streamed():
    batches.HOST_BUDGET = 0
    return CASES["adam, MLP"]()


def planted_fault():
    """A module that forgets the device, to show that the pretend one notices."""
    model, X, y = CASES["adam, MLP"]()
    layer = torch.nn.Linear(X.shape[1], 1)
    layer.register_forward_hook(lambda module, inputs, output: output + torch.ones(1))
    return model.set_params(model=layer), X, y


def old_card():
    """It takes copies, and computes nothing."""
    missing.update({aten.add, aten.mm, aten.addmm})
    return CASES["adam, MLP"]()


if __name__ == "__main__":
    descent.Descent.run_epoch = watched_epoch
    results = {}
    special = {"planted fault": planted_fault, "streamed": streamed, "old card": old_card}
    for name, case in (CASES | special).items():
        missing = set() if name.startswith("newton") else {aten.index_copy, aten.index_copy_}
        try:
            results[name] = compare(case)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    print(json.dumps(results))
