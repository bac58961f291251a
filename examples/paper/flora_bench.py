"""
Reading FLORA-Bench
===================

The loader and the embedding cache behind ``agent_workflows.py``. A file holds
one JSON object per line, and may be gzipped. Other fields than these are
ignored:

============== ================================================================
field          content
============== ================================================================
``nodes``      the agents' prompts, as ``{"0": prompt, ...}`` or as a list
``edge_index`` a list of directed ``[source, target]`` pairs of node numbers
``task``       the coding problem
``label``      whether the workflow solved it: 0 or 1, or a boolean
============== ================================================================

This schema follows FLORA-Bench's published loaders, and has not been run on
its files. To check a file, run ``python examples/paper/flora_bench.py FILE``.
"""

import argparse
import gzip
import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
# Between records, this also skips the punctuation of one JSON array.
BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff\x1a]*")


@dataclass(frozen=True)
class Run:
    """One workflow on one task."""

    prompts: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]
    task: str
    label: int

    @property
    def source(self):
        """HumanEval's problems have a docstring, and MBPP's do not."""
        return (
            "HumanEval" if '"""' in self.task or "'''" in self.task else "MBPP"
        )


def load_splits(path):
    """Return the training, validation and test runs.

    `path` is a folder of train.jsonl, val.jsonl and test.jsonl, or the folder
    above Coding-AF. A single file is split 80/10/10 at random, always in the
    same way.
    """
    path = Path(path)
    if (path / "Coding-AF").is_dir():
        path = path / "Coding-AF"
    if path.is_dir():
        return [
            read_runs(_find(path, split)) for split in ("train", "val", "test")
        ]
    runs = read_runs(path)
    if len(runs) < 10:
        raise ValueError(
            f"{path}: {len(runs)} records are too few to split 80/10/10."
        )
    order = np.random.default_rng(0).permutation(len(runs))
    parts = np.split(order, [8 * len(runs) // 10, 9 * len(runs) // 10])
    return [[runs[row] for row in part] for part in parts]


def read_runs(path):
    """Return a file's runs. A ValueError names the bad line and field."""
    runs = []
    for line, record in _records(path):
        try:
            runs.append(_parse(record))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not runs:
        raise ValueError(f"{path} holds no records.")
    return runs


def embed(texts, cache):
    """Return `{text: unit vector}`, and keep them in the folder `cache`."""
    folder = Path(cache, ENCODER)
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        text: folder / f"{hashlib.sha256(text.encode()).hexdigest()}.npy"
        for text in texts
    }
    missing = [text for text, file in files.items() if not file.exists()]
    if missing:
        from sentence_transformers import SentenceTransformer

        vectors = SentenceTransformer(ENCODER).encode(
            missing, normalize_embeddings=True
        )
        for text, vector in zip(missing, vectors, strict=True):
            # An interrupt leaves no bad entry.
            partial = files[text].with_suffix(".partial.npy")
            np.save(partial, vector)
            partial.replace(files[text])
    return {text: np.load(file) for text, file in files.items()}


def _find(folder, split):
    for name in (f"{split}.jsonl", f"{split}.jsonl.gz"):
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(
        f"{folder} holds no {split}.jsonl. Give the Coding-AF folder, or a "
        "file."
    )


def _text(path):
    data = Path(path).read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (EOFError, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{path} is a damaged gzip file: {error}."
            ) from None
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`."
        )
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not valid text. Save the file as UTF-8."
        ) from None


def _records(path):
    """Yield each JSON value with the line on which it starts."""
    text, decoder = _text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (following := BETWEEN_RECORDS.match(text, end).end()) < len(text):
        line, start = line + text.count("\n", start, following), following
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {line}: not valid JSON ({error.msg}: "
                f"line {error.lineno}, column {error.colno})."
            ) from None
        yield line, record


def _parse(record):
    if not isinstance(record, dict):
        raise ValueError(
            f"a record must be a JSON object, not {record!r:.40}."
        )
    for field in ("nodes", "edge_index", "task", "label"):
        if field not in record:
            raise ValueError(
                f"field {field!r} is missing; the record has {list(record)}."
            )
    prompts = _prompts(record["nodes"])
    edges = _edges(record["edge_index"], len(prompts))
    if not isinstance(record["task"], str) or not record["task"].strip():
        raise ValueError(
            "field 'task' must be the problem's text, "
            f"not {record['task']!r:.40}."
        )
    label = LABELS.get(str(record["label"]).strip().lower())
    if label is None:
        raise ValueError(
            "field 'label' must be 0, 1, true or false, "
            f"not {record['label']!r:.40}."
        )
    return Run(prompts, edges, record["task"], label)


def _prompts(nodes):
    prompts = nodes
    if isinstance(nodes, dict):
        # Tools that sort keys put "10" before "2". Any other keys count in the
        # order written.
        numbers = [str(number) for number in range(len(nodes))]
        prompts = [
            nodes[key]
            for key in (numbers if set(nodes) == set(numbers) else nodes)
        ]
    if not (
        isinstance(prompts, list)
        and prompts
        and all(isinstance(p, str) for p in prompts)
    ):
        raise ValueError(
            f"field 'nodes' must hold one text per node, not {nodes!r:.40}."
        )
    return tuple(prompts)


def _edges(pairs, n_nodes):
    if not isinstance(pairs, list):
        raise ValueError(
            f"field 'edge_index' must be a list of pairs, not {pairs!r:.40}."
        )
    numbers = {
        spelling: node
        for node in range(n_nodes)
        for spelling in (f"{node}", f"{node}.0")
    }
    edges = []
    for pair in pairs:
        edge = (
            tuple(numbers.get(str(end)) for end in pair)
            if isinstance(pair, list)
            else ()
        )
        if len(edge) != 2 or None in edge:
            raise ValueError(
                "field 'edge_index' must hold [source, target] pairs of "
                f"nodes 0 to {n_nodes - 1}, not {pair!r:.40}."
            )
        edges.append(edge)
    return tuple(edges)


def main():
    parser = argparse.ArgumentParser(
        description="Check a FLORA-Bench file, and summarise it."
    )
    parser.add_argument("file", type=Path)
    try:
        runs = read_runs(parser.parse_args().file)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    n_passed = sum(run.label for run in runs)
    n_nodes = sum(len(run.prompts) for run in runs)
    n_edges = sum(len(run.edges) for run in runs)
    print(f"{len(runs)} runs, of which {n_passed} succeeded")
    print(f"{n_nodes} nodes and {n_edges} edges")
    print(dict(Counter(run.source for run in runs)))


if __name__ == "__main__":
    main()
