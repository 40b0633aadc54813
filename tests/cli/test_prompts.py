import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft._api.json_reader import JsonReader
from foredraft._api.prompt_files import read_prompts

LINES = [
    '{"question_id": 7, "category": "qa", "turns": ["é\u2028x", "unused"]}',
    "",
    '{"prompt": "b"}',
    '{"messages": [{"role": "user", "content": "c"}]}',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(newline.join(LINES).encode(encoding))
    records = read_prompts(path)
    assert [record.messages[0]["content"] for record in records] == ["é\u2028x", "b", "c"]
    assert (records[0].question_id, records[0].category) == ("7", "qa")
    assert records[2].location.endswith("line 4")


def test_a_list_of_messages_is_one_conversation_and_joined_files_are_read(tmp_path):
    line = '\ufeff[{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]\r\n'
    (tmp_path / "prompts").write_bytes((line * 2).encode())
    assert [len(record.messages) for record in read_prompts(tmp_path / "prompts")] == [2, 2]


@pytest.mark.parametrize("name", ["prompts.json", "prompts.txt"])
def test_a_json_array_is_read(tmp_path, name):
    (tmp_path / name).write_text(
        '[\n "a",\n {"prompt": [{"role": "user", "content": "b"}], "question_id": null}\n]'
    )
    records = read_prompts(tmp_path / name)
    assert [(r.messages[0]["content"], r.question_id) for r in records] == [
        ("a", None),
        ("b", None),
    ]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n", "no prompts"),
        (b'"a"\n{"prompt": ', "line 2: not valid JSON"),
        (b'"a"\n\n{"text": "a"}', "line 3: a record needs"),
        (b'[\n"a",\nb\n]', "line 3: not valid JSON"),
        (b'[\n"a"\n"b"]', "line 3: not valid JSON"),
        (b'["a",]', "line 1: not valid JSON"),
        (b'["a",\n"b"', "line 2: not valid JSON"),
        (b'{"prompt":\n"a"\n"b"', "line 1: not valid JSON"),
        (b'{"turns": []}', "line 1: the prompt is empty"),
        (b'{"prompt": 4}', "line 1: prompt"),
        (b'"caf\xe9"', "line 1: not UTF-8"),
        (b'[\n"a",\n\n{"prompt": 4}]', "line 4: prompt"),
        (b'"a"\n{"messages": [{"role": "user"}]}', "line 2: the content of message 1"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, problem):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(ForedraftError, match=problem):
        read_prompts(tmp_path / "prompts.jsonl")


VALUES = st.text() | st.dictionaries(st.text(), st.lists(st.text() | st.integers()), max_size=2)


@given(st.lists(VALUES), st.sampled_from([None, 0, 2]), st.booleans())
def test_json_is_read_however_it_is_laid_out(values, indent, is_array):
    wholes = [values] if is_array else values
    text = "\n".join(json.dumps(each, indent=indent) for each in wholes)
    reader = JsonReader(iter(text.splitlines(keepends=True)), "file")
    assert [value for _, value in reader.values(lambda item: False)] == values


@pytest.mark.parametrize("head", [['"a"\n', "{oops\n"], ["[\n", '"a",\n', "{oops\n"]])
def test_a_record_or_an_error_comes_before_the_rest_is_read(head):
    lines = iter(head + ['"b",\n'] * 1000)
    values = JsonReader(lines, "file").values(lambda item: False)
    assert next(values) == (len(head) - 1, "a")
    with pytest.raises(ForedraftError, match=f"line {len(head)}: not valid"):
        next(values)
    assert len(list(lines)) > 990
