"""Writes prompts for `foredraft bench`: several questions about one long part of Python's manual.

python benchmarks/long_prompts.py 7900 > long.jsonl
"""

import argparse
import json
from pydoc_data.topics import topics

from hard_cases import TARGET
from tokenizers import Tokenizer

from foredraft._checkpoint.hub import Repository

QUESTIONS = (
    "Explain all this to a beginner.",
    "Which of these types can be changed in place, and why does that matter?",
    "Write a short program that uses three of these types.",
    "What is the difference between a generator function and a coroutine function?",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int)
    tokenizer = Tokenizer.from_file(str(Repository(TARGET).require("tokenizer.json")))
    ids = tokenizer.encode(topics["types"] + topics["specialnames"]).ids
    text = tokenizer.decode(ids[: parser.parse_args().tokens])
    for index, question in enumerate(QUESTIONS):
        # Some engines' drafts read the text after the first token, which slows the first answer.
        category = "cached" if index else "first"
        print(json.dumps({"prompt": f"{text}\n\n{question}", "category": category}))


if __name__ == "__main__":
    main()
