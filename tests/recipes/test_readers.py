import gzip
import json
import os
import threading
import time

import pytest

from fastmc.recipes.readers import babi, files, json_file
from fastmc.recipes.readers.babi import Story, read_babi
from fastmc.recipes.readers.cloze import read_cloze
from fastmc.recipes.readers.dialogues import Exchange, read_dialogues
from fastmc.recipes.readers.glove import read_glove
from fastmc.recipes.readers.squad import Question, read_squad
from tests.recipes import samples


def read_vectors(path):
    return {word: vector.tolist() for word, vector in read_glove(path, 100).items()}


BABI = "1 Zoë left.\n2 Who left? \tZoë\t1\n3 小明去了花园。\n4 Who?\tZoë,小明\t3 1\n1 A ran.\n2 Who?\tA\n"
STORIES = [
    Story(("Zoë left.",), "Who left?", ("Zoë",), (0,), 1),
    Story(("Zoë left.", "小明去了花园。"), "Who?", ("Zoë", "小明"), (1, 0), 1),
    Story(("A ran.",), "Who?", ("A",), (), 2),
]
SPAN = Question("小明去了花园。", "谁去了花园", ("小明",), 0, "7", 0)
SPANS = [SPAN, SPAN._replace(id="8"), Question("Zoë\u2028left.", "Who?", ("Zoë", "Zoe"), 0, "9", 1)]
ROWS = samples.squad_rows(SPANS)
CLOZE = Question("@entity10 met @entity1 .", "@placeholder was met", ("@entity1",), 14, "page-x", 0)
UBUNTU = 'Context,Utterance,Label\n"a, ""b"" __eou__ c __eou__ __eot__ d __eou__ __eot__ ",e __eou__,1.0\nf,g,0\n'
FORMATS = {
    "babi": (read_babi, BABI, STORIES),
    "squad": (read_squad, samples.squad([SPAN]), [SPAN]),
    "squad-export": (read_squad, samples.squad([SPAN._replace(start=0.0)]), [SPAN]),
    "squad-lines": (read_squad, samples.json_lines(ROWS), SPANS),
    "squad-shuffled-lines": (read_squad, samples.json_lines([ROWS[0], ROWS[2], ROWS[1]]), SPANS),
    "squad-rows": (read_squad, json.dumps(ROWS, indent=1), SPANS),
    "squad-rows-as-data": (read_squad, json.dumps({"version": "1.1", "data": ROWS}), SPANS),
    "ubuntu-title": (read_dialogues, "Chats,\n,\nContext,Utterance\na,b\n", [Exchange(("a",), "b")]),
    "ubuntu-export": (read_dialogues, "sep=;\nLabel;Context;Utterance\n1,0E+00;a;b\n", [Exchange(("a",), "b")]),
    "cloze": (read_cloze, samples.cloze(CLOZE._replace(id="x")) * 2, [CLOZE, CLOZE]),
    "glove": (
        read_vectors,
        "The 1 -2.5\n花 0 1e2\n. . . 3 4\nthe 9 9\n",
        {"the": [1, -2.5], "花": [0, 100], ". . .": [3, 4]},
    ),
    "glove-spaces": (
        read_vectors,
        "  0.1e1 2.0\nroute 66 3.0 4.0\n\xa0 5.0 6.0\n 1.5 7.0 8.0\nthe 9.0 0.5\n",
        {" ": [1, 2], "route 66": [3, 4], "\xa0": [5, 6], "1.5": [7, 8], "the": [9, 0.5]},
    ),
    "glove-counts": (read_vectors, "2 2\nnew york 1 2\n7 3 4\n", {"new york": [1, 2], "7": [3, 4]}),
    "dailydialog": (
        read_dialogues,
        "Hi . __eou__ 你好 __eou__ Bye __eou__\nAlone __eou__\n",
        [Exchange(("Hi .",), "你好"), Exchange(("Hi .", "你好"), "Bye")],
    ),
    "ubuntu": (read_dialogues, UBUNTU, [Exchange(('a, "b" c', "d"), "e")]),
    "ubuntu-test": (read_dialogues, "Context;Ground Truth Utterance;Distractor_0\na;b;c\n", [Exchange(("a",), "b")]),
    "babi-dialogue": (read_dialogues, "1 A ran.\n2 Who?\tA\t1\n", [Exchange(("A ran.", "Who?"), "A", (0,), 1)]),
}
SPELLINGS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "trailing-spaces": lambda text: text.replace("\n", " \n").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "tabs-as-spaces": lambda text: text.expandtabs().encode(),
}


@pytest.fixture
def write(tmp_path):
    def written(content):
        path = tmp_path / "input.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return written


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_spelling_reads_the_same(write, name, spelling):
    read, text, expected = FORMATS[name]
    assert read(write(SPELLINGS[spelling](text))) == expected


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_babi, "1 A.\n\nB.\n", "line 3: a bAbI line is a number and a sentence"),
        (read_babi, "1 A.\n3 B.\n", "line 2: numbered 3, but must be 1 to start a story, or 2"),
        (read_babi, "1 A.\n2 Who?\n", "line 2: the question has no answer"),
        (read_babi, "1 A.\n2 Who?\t\t1\n", "line 2: the answer is ''"),
        (read_babi, "1 A.\n2 Who?\tA\t2\n", "line 2: the supporting fact '2' is not"),
        (read_babi, "1 A.\n2 Who? Ada.\n", "line 2: 'Ada.' may be an answer or a statement"),
        (read_babi, "1 A.\n2 Where?\troom 1\n", "line 2: 'room 1' may end in supporting facts"),
        (read_babi, "1 A.\n2 Where is A attic 1\n", "line 2: this seems to be a question"),
        (read_babi, "1 A.\n2 Where is A? In bed.\n", "line 2: 'In bed.' may be an answer or a statement"),
        (read_babi, "1 A.\n2 A went\thome.\n", "line 2: this seems to be a statement with a tab"),
        (read_babi, "1 Who?\tA\n", "line 1: the question comes before any statement"),
        (read_babi, b"1 A.\n2 Zo\xeb left.\n", "line 2: not UTF-8 text"),
        (read_babi, "1 " + "a " * 2000, "line 1: longer than the limit of 2,000"),
        (read_babi, gzip.compress(BABI.encode())[:-9], "gzip file is damaged or cut short"),
        (read_babi, "", "no questions"),
        (read_squad, '{"data":\n[', "line 2: not valid JSON"),
        (read_squad, "[]", "no questions"),
        (read_squad, "[1]", r"line 1: \[0\] is an integer, but must be an object"),
        (read_squad, samples.json_lines([*ROWS, {"question": "Who?"}]), 'line 4: the top level has no "context"'),
        (read_squad, samples.json_lines(ROWS)[:-9], "line 3: not valid JSON, or cut short"),
        (read_squad, '{"v": [1],\n"data": [{"paragraphs": []},\n{}]}', r'line 3: data\[1\] has no "paragraphs"'),
        (read_squad, samples.squad([SPAN._replace(answers=("x",))]), r"line 11: .*text is 'x', which is not in"),
        (read_squad, samples.squad([SPAN._replace(question=" ")]), r"line 10: .*qas\[0\].question is empty"),
        (read_squad, "[" * 33 + "]" * 33, "nested deeper than the limit of 32"),
        (read_squad, "[" * 100_000, "nested deeper than the limit of 32"),
        (read_cloze, "url\n\n@entity1\n\nwho\n", "line 5: .* question with @placeholder"),
        (read_cloze, "url\n@entity1\n@placeholder\n@entity2\n", "line 4: the answer is '@entity2'"),
        (read_cloze, "url\n@entity1\n", "line 2: the file ends before"),
        (read_vectors, "a 1 2\nb 1\n", "line 2: has 1 numbers, but the first word has 2"),
        (read_vectors, "a 1 2\nb 1 2 3\n", "line 2: has 3 numbers"),
        (read_vectors, "a 1 2,5\n", "line 1: '2,5' is not a number"),
        (read_vectors, "a 1 nan\n", "line 1: has a number that is not finite"),
        (read_dialogues, "Hello\n", "line 1: must be turns ended by __eou__"),
        (read_dialogues, "a __eou__ b __eou__\nc\n", "line 2: a dialogue is one line"),
        (read_dialogues, UBUNTU.partition("\n")[2], "line 1: .* needs a header"),
        (read_dialogues, '"a __eou__","b __eou__",1\n', "line 1: .* needs a header"),
        (read_dialogues, "a __eou__ \tb __eou__ \t0\n", "line 1: .* needs a header"),
        (read_dialogues, "a __eou__ b __eou__\nc __eou__;d __eou__\n", "line 2: .* needs a header"),
        (read_dialogues, "a __eou__ " * 1001, "line 1: more than the limit of 1,000 turns"),
        (read_dialogues, UBUNTU + "a,b\n", "line 4: has 2 fields, but the header has 3"),
        (read_dialogues, UBUNTU + "a,b,yes\n", "line 4: the label is 'yes'"),
        (read_dialogues, UBUNTU + '"a,b,1\nc,d,1\n', "line 4: not valid CSV"),
        (read_dialogues, "Context,Reply\na,b\n", "line 1: the header needs"),
        (read_dialogues, "a __EOS__ b,c,1\n", "line 1: seems to be Ubuntu 1.0, .* add the header"),
        (read_dialogues, "a,b,0\nc </s> d,e,1\n", "line 1: seems to be Ubuntu 1.0, .* add the header"),
        (read_dialogues, "1\ta\tb\tc\n", "line 1: seems to be the Ubuntu corpus in tab-separated form"),
        (read_dialogues, "0\ta __eou__\tb __eou__\n", "line 1: .* tab-separated form"),
        (read_dialogues, "2008-07-04T10:01:00.000Z\tada\t\tno sound\n", "line 1: .* tab-separated form"),
        (read_dialogues, "\n", "no dialogue"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_malformed_file_gets_its_name_line_and_cause(write, read, content, message):
    with pytest.raises(ValueError, match=rf"input\.txt.*{message}"):
        read(write(content))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_oversized_files_are_refused_before_parsing(write, monkeypatch, pack):
    with pytest.raises(ValueError, match="line 1: longer than the limit of 1,048,576"):
        read_dialogues(write(pack(b"a" * (files.MIB + 1))))
    monkeypatch.setattr(files, "MAX_LINES", 10)
    with pytest.raises(ValueError, match="limit of 10 lines"):
        read_babi(write(pack(b"bad\n" * 11)))
    for module, read in ((babi, read_babi), (json_file, read_squad)):
        monkeypatch.setattr(module, "MAX_BYTES", files.MIB)
        with pytest.raises(ValueError, match="limit of 1 MiB"):
            read(write(pack(b" " * (files.MIB + 1))))


def test_a_pipe_reads_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(BABI.encode())], daemon=True).start()
    assert read_babi(pipe) == STORIES


def test_skipped_and_moved_answers_are_counted(write, capsys):
    content = json.loads(samples.squad([SPAN._replace(start=3), SPAN._replace(answers=()), SPAN]))
    content["data"][0]["paragraphs"][2]["qas"][0]["is_impossible"] = True
    assert read_squad(write(json.dumps(content))) == [SPAN]
    said = capsys.readouterr().err
    assert "skipped 2 unanswerable" in said
    assert "1 answers were not at their answer_start" in said


@pytest.mark.parametrize(
    ("answers", "expected", "start"),
    [
        ({"text": ["max"], "answer_start": [0]}, ("Max",), 0),  # not the start of "maximum"
        ({"text": ["THE  MAXIMUM"], "answer_start": [0]}, ("the maximum",), 9),
        ({"text": ["cafe\u0301"], "answer_start": [None]}, ("café",), 21),
        ({"text": 1990, "answer_start": -1}, ("1990",), 29),
        ([{"text": ""}, {"text": "nobody"}, {"text": "paid"}], ("paid", "nobody"), 4),
        ("paid", ("paid",), 4),
    ],
)
def test_an_answer_is_mended_or_skipped_and_counted(write, capsys, answers, expected, start):
    row = {"context": "Max paid the maximum café in 1990.", "question": "?"}
    rows = [row | {"answers": {"text": ["Bo"], "answer_start": [0]}}, row | {"answers": answers}]
    (question,) = read_squad(write(samples.json_lines(rows)))
    assert (question.answers, question.start) == (expected, start)
    skipped, mended = capsys.readouterr().err.splitlines()
    assert "Skipped 1 questions" in skipped
    assert "line 1" in skipped
    assert "1 answers were not at their answer_start" in mended


@pytest.mark.parametrize(
    ("header", "warns"),
    [
        ("Utterance,Flag", True),
        ("Utterance,Label", False),
        ("Utterance,ID", False),
        ("Ground Truth Utterance,X", False),
    ],
)
def test_a_column_that_may_hold_labels_is_not_ignored_in_silence(write, capsys, header, warns):
    assert read_dialogues(write(f"Context,{header}\na,b,1\n")) == [Exchange(("a",), "b")]
    assert ("no column is named Label" in capsys.readouterr().err) == warns


def test_a_cloze_answer_is_mended_or_skipped_and_counted(write, capsys):
    text = "".join(samples.cloze(CLOZE._replace(id="x", answers=(answer,))) for answer in ("@entity5", "@Entity1"))
    assert read_cloze(write(text)) == [CLOZE]
    assert "Skipped 1 questions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "answer", "supports"),
    [
        ("What? milk, apple 1", ("milk", "apple"), (0,)),
        ("What?living room", ("living room",), ()),
        ("What? 2 1", ("2",), (0,)),
        ("What? garden\t1", ("garden",), (0,)),
        ("What?\tMay 1990", ("May 1990",), ()),
        ("What?\troom 1\t", ("room 1",), ()),
    ],
)
def test_a_babi_question_is_found_whatever_divides_its_parts(write, line, answer, supports):
    facts = 'Ada said "why?" and left', "Why? Nobody knows."
    stories = read_babi(write(f"1 {facts[0]}\t\t\n2 {facts[1]}\n3 {line}\n"))
    assert stories == [Story(facts, "What?", answer, supports, 1)]


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (read_babi, "1 A.\n2 Who?\n3 Why?\tso\t1\n", [Story(("A.",), text, group=1) for text in ("Who?", "Why?")]),
        (
            read_squad,
            samples.json_lines([{"id": 0, "context": "A", "question": "?", "answers": []}, ROWS[0]]),
            [Question("A", "?", id=0), Question(*SPAN[:2], id="7")],
        ),
        (
            read_cloze,
            f"page-x\n{CLOZE.passage}\n{CLOZE.question}\n" + samples.cloze(CLOZE._replace(id="x")),
            [Question(*CLOZE[:2], id="page-x")] * 2,
        ),
        (read_dialogues, "a __eou__ b __eou__\nc __eou__\n", [Exchange(("a", "b")), Exchange(("c",))]),
        (read_dialogues, "ID,Context\nx,a __eot__ b\n", [Exchange(("a", "b"), id="x")]),
        (read_dialogues, UBUNTU, [Exchange(('a, "b" c', "d")), Exchange(("f",))]),
    ],
)
def test_a_file_to_predict_needs_no_answers_and_loses_no_example(write, read, text, expected):
    assert read(write(text), labelled=False) == expected


@pytest.mark.parametrize(
    ("read", "name", "count"),
    [
        (read_babi, "babi/en/qa8_lists-sets_test.txt.gz", 1000),
        (read_squad, "squad/dev-v2.0.subset.json.gz", 6078 - 3168),
        (read_squad, "squad/xquad.zh.json.gz", 1190),
        (read_dialogues, "dialogue/dailydialog/dialogues_test.txt.gz", 6740),
        (read_dialogues, "dialogue/ubuntu_v2_sample/ubuntu_corpus_dev.csv.gz", 99),
        (lambda path: read_glove(path, 10**6), "glove/glove.6B.50d-relativized.txt.gz", 8453),
    ],
)
def test_public_files_are_read_whole(data, read, name, count):
    assert len(read(data / name)) == count


def answer_row(context, answer, offset):
    return {"context": context, "question": "Which?", "answers": {"text": [answer], "answer_start": [offset]}}


@pytest.mark.parametrize(("encoding", "size"), [("utf-32-le", 4), ("utf-16-le", 2), ("utf-8", 1)])
@pytest.mark.parametrize("answer", ["Ada", "ada"])
def test_an_offset_may_count_characters_utf_16_units_or_bytes(write, encoding, size, answer):
    before = "\U0001f600" * 8 + " é "
    row = answer_row(before + "Ada greeted Ada and Ada", answer, len(before.encode(encoding)) // size)
    assert read_squad(write(json.dumps(row)))[0].start == len(before)


def test_the_rest_of_the_file_decides_an_offset_that_fits_two_units(write):
    unclear, in_bytes = answer_row("éé 5 5", "5", 5), answer_row("é 7", "7", 3)
    assert read_squad(write(json.dumps([unclear])))[0].start == 5
    assert read_squad(write(json.dumps([unclear, in_bytes])))[0].start == 3


@pytest.mark.parametrize(
    ("context", "answer", "offset", "start", "in_revision_1"),
    [
        ("In 1995 it had 5 members.", "5", None, 15, 6),
        ("In 1995 it had 5 members.", "5", 7, 15, 6),
        ("In 1995 it had 5 members.", "5", 6, 6, 6),
        ("50 of 5", "5", None, 6, 0),
        ("3.5 or 5,000 or 5.", "5", None, 16, 2),
        ("the party of Art", "art", None, 13, 5),
        ("the 1990s", "1990", None, 4, 4),
        ("1995年有5个", "5", None, 6, 3),
    ],
)
def test_a_corrected_offset_prefers_a_whole_word(write, context, answer, offset, start, in_revision_1):
    path = write(json.dumps(answer_row(context, answer, offset)))
    assert (read_squad(path)[0].start, read_squad(path, revision=1)[0].start) == (start, in_revision_1)


@pytest.mark.parametrize("mark", ["__EOS__", "__eos__", "</s>"])
def test_the_turn_marks_of_ubuntu_1_are_read(write, mark):
    path = write(f"Context,Utterance,Label\na {mark} <s>b</s> {mark} c,d {mark},1\nsay </s> __eot__ e,f,1\n")
    assert read_dialogues(path) == [Exchange(("a", "<s>b</s>", "c"), "d"), Exchange(("say </s>", "e"), "f", group=1)]
    assert read_dialogues(path, labelled=False)[0].context == ("a", "<s>b</s>", "c")
    assert len(read_dialogues(path, revision=1)[0].context) == 1


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_dialogues, "a __eou__" + "\t" * 200_000 + "b __eou__\n"),
        (read_dialogues, "a __eou__" + " \t" * 100_000 + "b __eou__\n"),
        (read_babi, "1 A?" + " " * 900 + "a" * 900 + "?) b.\n2 Who?\tA\n"),
    ],
    ids=["tabs", "spaces-and-tabs", "babi"],
)
def test_long_runs_of_one_character_do_not_slow_a_reader(write, read, text):
    path, start = write(text), time.process_time()
    assert len(read(path)) == 1
    assert time.process_time() - start < 1
