"""The FLORA-Bench loader of the paper's example reads ordinary files, and names bad records."""

import gzip
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from examples.paper.flora_bench import Run, embed, load_splits, read_runs

RECORD = {
    "nodes": {"0": "Plan.", "1": "Write the café's code.\u2028Now."},
    "edge_index": [[0, 1]],
    "task": "Add two numbers.",
    "label": 1,
    "workflow_id": 3,
}
RUN = Run(("Plan.", "Write the café's code.\u2028Now."), ((0, 1),), "Add two numbers.", 1)


def line(**changes):
    return json.dumps(RECORD | changes, ensure_ascii=False) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "runs.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_runs(path)

    return read


TWO = 2 * line()
SPELLINGS = {
    "plain": TWO,
    "no final newline": TWO.rstrip(),
    "blank lines": f"\n{line()}  \n\n{line()}\n",
    "CRLF": TWO.replace("\n", "\r\n"),
    "CR": TWO.replace("\n", "\r"),
    "two files with byte-order marks": 2 * line().encode("utf-8-sig"),
    "UTF-16": TWO.encode("utf-16"),
    "gzip": gzip.compress(TWO.encode(), mtime=0),
    "indented": 2 * json.dumps(RECORD, indent=2),
    "one array": json.dumps([RECORD, RECORD]),
    "boolean labels": line(label=True) + line(label="True"),
    "text and float labels": line(label="1") + line(label=1.0),
    "text and float edges": line(edge_index=[["0", "1"]]) + line(edge_index=[[0.0, 1.0]]),
    "listed and named nodes": line(nodes=RUN.prompts)
    + line(nodes=dict(zip("ba", RUN.prompts, strict=True))),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_the_same_runs(read, content):
    assert read(content) == [RUN, RUN]


def test_a_failed_run_without_edges(read):
    (run,) = read(line(edge_index=[], label="false"))
    assert (run.edges, run.label) == ((), 0)


def test_sorted_keys_do_not_renumber_the_nodes(read):
    nodes = {str(number): f"agent {number}" for number in range(12)}
    (run,) = read(json.dumps(RECORD | {"nodes": nodes}, sort_keys=True))
    assert run.prompts == tuple(nodes.values())


@pytest.mark.parametrize(
    ("task", "source"),
    [('def f():\n """Do."""', "HumanEval"), ("def f():\n '''Do.'''", "HumanEval"), ("Do.", "MBPP")],
)
def test_source(read, task, source):
    assert read(line(task=task))[0].source == source


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line(label=2), "field 'label'"),
        (line(label=0.5), "field 'label'"),
        (line(label=None), "field 'label'"),
        (line(task=" "), "field 'task'"),
        (line(nodes={}), "field 'nodes'"),
        (line(nodes={"0": "Plan.", "1": None}), "field 'nodes'"),
        (line(edge_index=None), "field 'edge_index'"),
        (line(edge_index=[[0, 2]]), "field 'edge_index'.*nodes 0 to 1"),
        (line(edge_index=[[0, -1]]), "field 'edge_index'"),
        (line(edge_index=[[0, 1, 0], [1, 0, 1]]), "field 'edge_index'"),
        (line().replace('"task"', '"problem"'), "field 'task' is missing"),
        (line()[:30] + "\n", "not valid JSON"),
        ("7\n", "a record must be a JSON object"),
    ],
)
def test_a_bad_record_is_named(read, bad, cause):
    with pytest.raises(ValueError, match=f"runs.jsonl, line 3: {cause}"):
        read(line() + "\r\n" + bad + line())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no records"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SPELLINGS["gzip"][:40], "damaged gzip"),
        (b'\n{"task": "caf\xe9"}', "line 2: .*UTF-8"),
    ],
    ids=["empty", "pointer", "truncated", "latin-1"],
)
def test_a_bad_file_is_named(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_a_folder_keeps_its_splits(tmp_path):
    folder = tmp_path / "Coding-AF"
    folder.mkdir()
    with pytest.raises(FileNotFoundError, match=r"no train\.jsonl"):
        load_splits(folder)
    for name, size in {"train": 3, "val": 2, "test": 1}.items():
        (folder / f"{name}.jsonl").write_bytes(size * line().encode())
    assert load_splits(folder) == load_splits(tmp_path) == [3 * [RUN], 2 * [RUN], [RUN]]


def test_a_single_file_is_split_without_overlap(tmp_path):
    path = tmp_path / "runs.jsonl"
    path.write_bytes("".join(line(task=f"task {number}") for number in range(20)).encode())
    splits = load_splits(path)
    assert [len(runs) for runs in splits] == [16, 2, 2]
    assert len({run.task for runs in splits for run in runs}) == 20
    assert splits == load_splits(path)


def test_each_text_is_embedded_once(tmp_path, monkeypatch):
    encoded = []

    def encode(texts, normalize_embeddings):
        encoded.extend(texts)
        return np.array([[len(text)] for text in texts])

    library = SimpleNamespace(SentenceTransformer=lambda name: SimpleNamespace(encode=encode))
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    embed(["a", "bb", "a"], tmp_path)
    assert embed(["ccc", "bb"], tmp_path) == {"ccc": [3], "bb": [2]}
    assert encoded == ["a", "bb", "ccc"]
