"""The answers in tests/spark, which the Rust suite holds dredge to, are Spark's."""

import pytest

from harness import corpus


@pytest.mark.parametrize("path", corpus.FILES, ids=lambda path: path.stem)
def test_the_recorded_answers_are_sparks(spark, path):
    answers = list(corpus.answers(corpus.asker(spark), corpus.cases(path)))
    assert answers
    assert [(case.sql, case.recorded, found) for case, found in answers if found != case.recorded] == []
