import pytest

from envs.errors import InputError
from envs.support import json_io
from envs.support.json_io import read_records


@pytest.fixture
def parse_records(tmp_path):
    def write_and_read(content: bytes):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(content)
        return list(read_records(path))

    return write_and_read


def test_read_records_handles_bom_line_endings_and_blank_lines(parse_records):
    assert parse_records(b'\xef\xbb\xbf{"a": 1}\r\n\r  \n{"a": 2}') == [(1, {"a": 1}), (4, {"a": 2})]


def test_read_records_normalizes_only_top_level_keys(parse_records):
    assert parse_records(b'{" Task_ID ": {"Inner": 1}}') == [(1, {"task_id": {"Inner": 1}})]


def test_read_records_keeps_unicode_separators_and_surrogate_pairs(parse_records):
    assert parse_records('{"a": "x\u2028y\x85z \\ud83d\\ude00"}\n'.encode()) == [(1, {"a": "x\u2028y\x85z \U0001f600"})]


def test_read_records_keeps_value_and_text_of_floats(parse_records):
    [(_, record)] = parse_records(b'{"a": 2.70}')
    assert (record["a"], str(record["a"])) == (2.7, "2.70")


INVALID_LINES = {
    "latin-1": (b'{"a": "caf\xe9"}', "not UTF-8"),
    "utf-16": ('{"a": 1}'.encode("utf-16"), "not UTF-8"),
    "truncated": (b'{"a": "b', "not valid JSON: Unterminated string starting at column 7"),
    "two objects": (b"{} {}", "not valid JSON"),
    "NaN": (b'{"a": NaN}', "NaN is not a JSON value"),
    "deep": (b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
    "huge integer": (b'{"a": ' + b"7" * 9000 + b"}", "9,000 digits"),
    "surrogate in a value": (b'{"a": ["\\ud800"]}', "lone surrogate"),
    "surrogate in a key": (b'{"\\udc00": 1}', "lone surrogate"),
    "scalar": (b'"text"', "not a JSON object"),
    "repeated key": (b'{"a": {"b": 1, "b": 2}}', "'b' appears twice"),
    "repeated key in another case": (b'{"gold": 1, "Gold ": 2}', "'gold' appears twice"),
    "comment": (b"# tasks", "not a JSON object: '# tasks'"),
    "utf-16 without BOM": ('{"a": 1}'.encode("utf-16-le"), "not UTF-8"),
    "array": (b'[{"a": 1}]', "JSON array"),
    "pretty-printed": (b'{\n  "a": 1\n}', "pretty-printed"),
}


@pytest.mark.parametrize(("line", "cause"), INVALID_LINES.values(), ids=INVALID_LINES)
def test_read_records_reports_line_and_cause_of_invalid_line(parse_records, line, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl:3: .*{cause}"):
        parse_records(b'{"fine": 1}\n\n' + line + b"\n")


def test_read_records_rejects_line_above_size_limit(parse_records):
    def make_line(size):
        return b'{"a": "' + b"x" * (size - 10) + b'"}\n'

    assert len(parse_records(make_line(json_io.MAX_LINE_BYTES))) == 1
    with pytest.raises(InputError, match=":1: the line is longer than 16 MiB"):
        parse_records(make_line(json_io.MAX_LINE_BYTES + 1))


@pytest.mark.parametrize(("name", "cause"), [("absent.jsonl", "No such file"), (".", "Is a directory")])
def test_read_records_rejects_unreadable_path(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"cannot be read: {cause}"):
        list(read_records(tmp_path / name))
