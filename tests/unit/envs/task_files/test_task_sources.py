"""Several files, directories of shards, and Hub datasets."""

from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from envs.errors import InputError
from envs.settings import EnvSettings


def write_shard(path, *questions):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": range(len(questions)), "question": questions, "answer": questions}), path)
    return path


def load_summaries(sources, **columns):
    return [
        (task.task_id, task.prompt, task.split) for task in EnvSettings(tasks=sources, columns=columns).load_tasks()
    ]


def test_several_files_have_unique_ids_and_a_test_file_is_held_out(tmp_path):
    paths = [write_shard(tmp_path / "sums.parquet", "1", "2"), write_shard(tmp_path / "sums_test.parquet", "3")]
    assert load_summaries([*paths, paths[0]]) == [("0", "1", "train"), ("1", "2", "train"), ("0@2", "3", "test")]
    assert {split for *_, split in load_summaries(paths, split="")} == {"train"}
    assert load_summaries(paths[1]) == [("0", "3", "train")]


def test_directory_of_shards_is_read_in_path_order(tmp_path):
    for name, question in [("train-00001-of-00002", "3"), ("train-00000-of-00002", "2"), ("test-00000-of-00001", "1")]:
        write_shard(tmp_path / "data" / f"{name}.parquet", question)
    (tmp_path / "LICENSE.md").write_text("MIT")
    assert [summary[1:] for summary in load_summaries(tmp_path)] == [("1", "test"), ("2", "train"), ("3", "train")]
    write_shard(tmp_path / "data" / "train-00002.parquet", "4", "")
    with pytest.raises(InputError, match=r"data/train-00002\.parquet: row 2: no prompt"):
        load_summaries(tmp_path)


@pytest.fixture
def dataset_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {"train": {"question": ["1"], "answer": [1]}, "test": {"question": ["2"], "answer": [2]}}
    return datasets.DatasetDict({split: datasets.Dataset.from_dict(table) for split, table in columns.items()})


@pytest.mark.parametrize(
    ("source", "expected_config", "expected_splits"),
    [
        ("owner/sums-1.5", None, ["train", "test"]),
        ("owner/sums-1.5:main", "main", ["train", "test"]),
        ("owner/sums-1.5::test", None, ["test"]),
    ],
)
def test_hub_id_selects_config_and_split(dataset_splits, monkeypatch, source, expected_config, expected_splits):
    def load_dataset(name, config, split):
        assert (name, config) == ("owner/sums-1.5", expected_config)
        return dataset_splits[split] if split else dataset_splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [split for *_, split in load_summaries(source)] == expected_splits


def test_directory_written_by_save_to_disk_is_read(dataset_splits):
    dataset_splits.save_to_disk("saved")
    assert [summary[1:] for summary in load_summaries("saved")] == [("1", "train"), ("2", "test")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/sums", "no such local path, and it cannot be loaded as the Hub dataset .*: offline"),
        ("owner/sums.csv", "cannot be read: No such file"),
        ("local/sums", "cannot be read: No such file"),
    ],
)
def test_only_a_hub_id_is_requested_from_the_hub(dataset_splits, monkeypatch, source, message):
    def load_dataset(*_, split):
        raise ConnectionError("offline")

    Path("local").mkdir()
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(InputError, match=f"{source}: {message}"):
        load_summaries(source)
