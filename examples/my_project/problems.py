"""A problem needs only `generate_samples`."""

from collections.abc import Iterator

from t2t import registry
from t2t.data_generators import text_problems

SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def spell(number: int) -> str:
    for size, name in (1000, "thousand"), (100, "hundred"):
        if number >= size:
            rest = f" {spell(number % size)}" if number % size else ""
            return f"{spell(number // size)} {name}{rest}"
    if number < 20:
        return SMALL.split()[number]
    return TENS.split()[number // 10 - 2] + (f" {spell(number % 10)}" if number % 10 else "")


@registry.register_problem
class SpellNumbers(text_problems.Text2TextProblem):
    """Digits to English words: 42 gives forty two."""

    vocab_type = text_problems.VocabType.CHARACTER
    target_vocab_type = text_problems.VocabType.TOKEN
    # Like the two above, this is an option: --gin_param="SpellNumbers.limit = 500".
    limit = 10_000

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[dict]:
        # One sample in 101 goes to the dev set.
        for number in range(self.limit):
            yield {"inputs": str(number), "targets": spell(number)}
