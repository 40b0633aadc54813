import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft._api.json_reader import JsonReader
from foredraft._api.prompt_files import file_entries, read_prompts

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


TABLE = [
    ["id", "prompt", "temperature", "max_tokens", "Topic"],
    ["a", 'Say "yes", or no; then\tstop', "0.5", "8", "x"],
    ["007", "Two\n\nlines, é", "", "", ""],
]
MEANING = [
    ("a", 'Say "yes", or no; then\tstop', {"temperature": 0.5, "max_tokens": 8}, {"Topic": "x"}),
    ("007", "Two\n\nlines, é", {}, {"Topic": ""}),
]


def table_text(rows, separator=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def meaning(path):
    return [(r.id, r.content, r.settings(), r.extras) for r in read_prompts(path)]


@pytest.mark.parametrize("name", ["p.csv", "P.TSV", "p.txt"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, separator, encoding, newline):
    (tmp_path / name).write_text(table_text(TABLE, separator), encoding, newline=newline)
    assert meaning(tmp_path / name) == MEANING


HEADER, FIRST, SECOND = TABLE
UNTIDY_TABLES = {
    "title": "sep=,\nMy prompts, for Monday\n\n" + table_text(TABLE),
    "title that is the column's name": "Prompt,,,,\n,,,,\n" + table_text(TABLE),
    "blank rows": table_text([[], HEADER, [], FIRST, [" ", "", ""], SECOND, [""] * 5]),
    "letter case": table_text([["ID", "Prompt", "TEMPERATURE", "Max Tokens", "Topic"], *TABLE[1:]]),
    "unused columns": table_text([["", *row, "", ""] for row in TABLE]),
    "separator after each row": table_text([HEADER, [*FIRST, ""], [*SECOND, ""]]),
    "short rows": table_text([HEADER, FIRST, SECOND[:2]]),
    "all quoted": table_text(TABLE, quoting=csv.QUOTE_ALL),
    "joined files": table_text([HEADER, FIRST])
    + "\ufeff"
    + table_text([["ID", *HEADER[1:]], SECOND]),
    "decimal comma": table_text(TABLE, ";").replace("0.5", "0,5").replace(";8", ";8.0"),
    "typed with spaces": "".join(
        ", ".join(table_text([[cell]]).removesuffix("\n") for cell in row) + "\n" for row in TABLE
    ),
}


@pytest.mark.parametrize("name", UNTIDY_TABLES)
def test_an_untidy_table_reads_as_the_clean_one(tmp_path, name):
    (tmp_path / "p.csv").write_text(UNTIDY_TABLES[name], "utf-8")
    assert meaning(tmp_path / "p.csv") == MEANING


@given(st.lists(st.text(st.sampled_from('ab ,;\t"\n'), min_size=1).filter(str.strip), min_size=1))
def test_any_text_survives_a_table(tmp_path_factory, prompts):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    for rows in ([[each] for each in ["prompt", *prompts]], enumerate(["prompt", *prompts])):
        path.write_text(table_text(rows))
        assert [record.content for record in read_prompts(path)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.csv", "Prompt\nOne, two\nThree; four", ["One, two", "Three; four"]),
        ("p.csv", "prompt,n\n" + "x" * 200_000, ["x" * 200_000]),
        ("p.txt", "Define model, prompt, token\nb", ["Define model, prompt, token", "b"]),
        ("p.csv", "prompt,topic\nWhat is one?,prompt", ["What is one?"]),
        ("p.csv", 'prompt\n"a prompt\nb,prompt"', ["a prompt\nb,prompt"]),
        ("p.txt", "a\nprompt\nb", ["a", "prompt", "b"]),
    ],
    ids=["one column", "long cell", "sentence", "word in a cell", "word in two lines", "word"],
)
def test_tables_and_plain_text_are_told_apart(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert [record.content for record in read_prompts(tmp_path / name)] == prompts


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("p.csv", b"id,question\n1,Why?", "no column named prompt; it begins with 'id,question'"),
        ("p.csv", b"id,prompt\n\n", "holds no prompts"),
        ("p.csv", b"id,prompt\n1,Hello, you", "line 2: the row has 3 cells.*double quotes"),
        ("p.csv", b"id,prompt,system\n1,Hello, you,", "line 2: the row has 4 cells"),
        ("p.csv", b'id,prompt\n1,"a\nb"\n2,"c\n3,d', "line 4: a cell that begins with a double"),
        ("p.tsv", b'id\tprompt\n1\t"Hi" she said', "line 2: a cell that begins with a double"),
        ("p.csv", b"id,prompt\n1,a\n2, ", "line 3: the prompt is empty"),
        ("p.csv", b"Prompt,,\nMonday,,\nid,prompt,topic\n1,a,b", "lines 1 and 3 both look like a"),
        ("p.csv", b"Prompt\nMonday\nprompt;topic\na;b", "lines 1 and 3 both look like a"),
        ("p.csv", b"Sheet,Prompt,v2\nprompt,topic\na,b", "lines 1 and 2 both look like a"),
        ("p.csv", b"id,prompt\n1,a\nprompt,id\nb,2", "lines 1 and 3 both look like a"),
        ("p.csv", b"prompt,Prompt\na,b", "two columns are named prompt"),
        ("p.csv", b"prompt\ncaf\xe9", "line 2: not UTF-8"),
        ("p.txt", b"Monday\nid\tprompt\n1\ta", "line 2 is a table's header"),
        ("p.xlsx", b"PK\x03\x04", "save its sheet as CSV"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ForedraftError, match=problem):
        read_prompts(tmp_path / name)


def test_cells_are_read_as_their_settings_types(tmp_path):
    cells = {"stop": '["a", "b"]', "ignore_eos": "TRUE", "logit_bias": '{"5": -2}', "regex": "1,5"}
    rows = [
        ["prompt", *cells, "top_p"],
        ["a", *cells.values()],
        ["b", "[1]"],
        ["c", *[""] * 4, "1,000"],
    ]
    (tmp_path / "p.csv").write_text(table_text(rows))
    first, second, third = file_entries(tmp_path / "p.csv")
    typed = {"stop": ["a", "b"], "ignore_eos": True, "logit_bias": {5: -2}, "regex": "1,5"}
    assert (first.settings(), second.settings()) == (typed, {"stop": "[1]"})
    with pytest.raises(ForedraftError, match="top_p cannot be '1,000'"):
        third.settings()


def test_other_commands_use_a_records_system_message_and_say_what_they_ignore(tmp_path, caplog):
    body = {"messages": [{"role": "user", "content": "c"}]}
    records = [{"prompt": "a", "system": "b", "seed": 1}, {"custom_id": "x", "body": body}]
    (tmp_path / "p.json").write_text(json.dumps(records))
    contents = [[m["content"] for m in each.messages] for each in read_prompts(tmp_path / "p.json")]
    assert contents == [["b", "a"], ["c"]]
    assert caplog.text.count("settings of its own, which only generate uses") == 1
