"""Examples written out in each file format, and settings that train in moments."""

import json

MODELS = ("bidaf", "dmn", "recosa")
TINY = ("--preset", "small", "--hidden-size", 12, "--batch-size", 16, "--dropout", 0.1, "--device", "cpu")


def babi(stories):
    lines = []
    for story in stories:
        supports = " ".join(str(index + 1) for index in story.supports)
        rows = [*story.facts, f"{story.question}\t{','.join(story.answer)}\t{supports}"]
        lines += [f"{number} {row}\n" for number, row in enumerate(rows, 1)]
    return "".join(lines)


def squad(questions):
    def paragraph(question):
        answers = [{"text": text, "answer_start": question.start} for text in question.answers]
        return {
            "context": question.passage,
            "qas": [{"id": question.id, "question": question.question, "answers": answers}],
        }

    return json.dumps({"data": [{"paragraphs": [*map(paragraph, questions)]}]}, indent=1, ensure_ascii=False)


def squad_rows(questions):
    """As Hugging Face's data sets have them."""
    return [
        {
            "id": question.id,
            "context": question.passage,
            "question": question.question,
            "answers": {"text": list(question.answers), "answer_start": [question.start] * len(question.answers)},
        }
        for question in questions
    ]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def cloze(question):
    parts = f"page-{question.id}", question.passage, question.question, question.answers[0], "@entity0:A\n@entity1:B"
    return "\n\n".join(parts) + "\n"


def daily_dialog(exchanges):
    return "".join(" __eou__ ".join([*exchange.context, exchange.response, "\n"]) for exchange in exchanges)
