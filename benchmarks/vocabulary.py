"""How many of a model's tokens a trimmed vocabulary holds when they are needed, by language.

A draft can only guess a token that it scores, so this bounds what trimming costs in acceptance.

python benchmarks/vocabulary.py HuggingFaceTB/SmolLM3-3B --quantize int8
"""

import argparse
from unittest import mock

from foredraft import LLM, Completion, SamplingParams
from foredraft._drafters.vocabulary import RUNNERS_UP, TrimmedVocabulary
from foredraft._runtime.trimming import TRIMMED_TOKENS

PROMPTS = {
    "English": ["Explain how bees make honey.", "What should I see on a first trip to Rome?"],
    "Python": [
        "Write a Python class for an LRU cache.",
        "Write a Python function that parses CSV.",
    ],
    "German": ["Erkläre, wie Bienen Honig machen.", "Was sollte ich mir in Rom ansehen?"],
    "Russian": ["Объясни, как пчёлы делают мёд.", "Что посмотреть в Риме в первый раз?"],
    "Chinese": ["请解释蜜蜂是如何酿蜜的。", "第一次去罗马应该看些什么。"],
}
TOKENS_PER_ROUND = 3  # The vocabulary learns of a round's tokens only after that round.


def coverage(answers: list[Completion], *, text: bool, runners_up: bool) -> list[float]:
    """The share for each answer in turn, from a vocabulary that has seen nothing before them."""
    vocabulary, shares = TrimmedVocabulary(mock.Mock(vocabulary=1 << 31), TRIMMED_TOKENS), []
    for answer in answers:
        assert answer.logprobs
        vocabulary.add(answer.prompt_token_ids if text else ())
        held = 0
        for start in range(0, len(answer.logprobs), TOKENS_PER_ROUND):
            rows = answer.logprobs[start : start + TOKENS_PER_ROUND]
            held += sum(row.token_id in vocabulary for row in rows)
            for row in rows:
                vocabulary.add([row.token_id] if text else ())
                vocabulary.add(row.top if runners_up else ())
        shares.append(held / len(answer.logprobs))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    args = parser.parse_args()

    chats = [[{"role": "user", "content": text}] for texts in PROMPTS.values() for text in texts]
    params = SamplingParams(temperature=0, max_tokens=192, logprobs=RUNNERS_UP)
    with LLM(args.model, quantize=args.quantize, speculation="off", draft=None) as llm:
        answers = llm.chat(chats, params, template_options={"enable_thinking": False})
    print(
        f"{'First, second answer':22}{'lowest ids':>14}{'and the text':>14}{'and runners-up':>16}"
    )
    for index, language in enumerate(PROMPTS):
        own = answers[2 * index : 2 * index + 2]
        shares = [
            ", ".join(f"{share:.0%}" for share in coverage(own, text=text, runners_up=runners_up))
            for text, runners_up in ((False, False), (True, False), (True, True))
        ]
        print(f"{language:22}{shares[0]:>14}{shares[1]:>14}{shares[2]:>16}")


if __name__ == "__main__":
    main()
