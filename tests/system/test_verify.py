"""`dredge verify`."""

import pytest

ROWS = """
    SELECT id, CAST(id % 3 AS INT) AS p, nullif(id % 5, 0) AS a, CAST(id / 4 AS DECIMAL(10, 2)) AS amount, concat('n', id) AS name,
        DATE '2030-01-01' AS day, TIMESTAMP '2030-01-01 10:00:00.000001' AS at
    FROM range(30)
"""


@pytest.fixture
def tables(dredge):
    dredge.sql(f"CREATE TABLE a PARTITIONED BY (p) AS {ROWS}; CREATE TABLE b AS {ROWS} ORDER BY id DESC")
    return dredge


def test_a_copy_in_another_layout_is_equal(tables):
    rows = tables.run("verify", "a", "b").rows
    assert [(row["p"], row["rows_a"], row["rows_b"], row["equal"]) for row in rows] == [(p, 10, 10, True) for p in range(3)]
    assert len({row["hash_a"] for row in rows}) == 3
    assert tables.run("verify", "a", "b", "--key", "id").rows == []
    assert tables.run("verify", "b", "b").row["rows_b"] == 30


@pytest.mark.parametrize("name", ["copy.parquet", "copy.csv", "copy.json"])
def test_a_table_is_compared_with_files(tables, name):
    tables.sql("SELECT * FROM a", "--output", name)
    tables.run("verify", "a", name)
    tables.sql("UPDATE a SET amount = amount + 0.01 WHERE id = 4")
    assert tables.run("verify", name, "a", "--key", "id", code=7).row["detail"] == "amount: 1.00 → 1.01"
    tables.run("verify", name, "a@v0")


def test_keys_show_the_missing_extra_and_changed_rows(tables):
    tables.sql(
        """DELETE FROM b WHERE id = 1; UPDATE b SET name = 'new', a = NULL WHERE id = 2; INSERT INTO b (id, p) VALUES (99, 0);
        INSERT INTO b SELECT * FROM a WHERE id = 7"""
    )
    ended = tables.run("verify", "a", "b", "--key", "id", code=7)
    assert [(row["difference"], row["id"]) for row in ended.rows] == [("missing", 1), ("changed", 2), ("changed", 7), ("extra", 99)]
    assert [row["detail"] for row in ended.rows[1:3]] == ["a: 2 → NULL, name: n2 → new", "the key is not unique"]
    assert "name: n1" in ended.rows[0]["detail"]
    limited = tables.run("verify", "a", "b", "--key", "id", "--limit", 1, code=7)
    assert len(limited.rows) == 1 and "1 missing, 1 extra, 2 changed" in limited.stderr
    assert [row["id"] for row in tables.run("verify", "a", "b", "--by", "id", code=7).rows if not row["equal"]] == [1, 2, 7, 99]


@pytest.mark.parametrize(
    ("one", "other", "code"),
    [
        ("1 AS x, CAST(NULL AS INT) AS y", "CAST(NULL AS INT) AS x, 1 AS y", 7),
        ("'ab' AS x, 'c' AS y", "'a' AS x, 'bc' AS y", 7),
        ("'' AS x", "CAST(NULL AS STRING) AS x", 7),
        ("array(1, 2) AS x", "array(2, 1) AS x", 7),
        ("named_struct('a', CAST(NULL AS INT)) AS x", "CAST(NULL AS STRUCT<a: INT>) AS x", 7),
        ("map('a', 1, 'b', 2) AS x", "map('a', 2, 'b', 1) AS x", 7),
        ("1 AS x", "1 AS y", 7),
        ("map('a', 1, 'b', 2) AS x", "map('b', 2, 'a', 1) AS x", 0),
        ("1 AS x, CAST('NaN' AS DOUBLE) AS y", "CAST('NaN' AS FLOAT) AS Y, 1.00 AS x", 0),
    ],
)
def test_values_are_compared_and_not_their_forms(dredge, one, other, code):
    dredge.sql(f"CREATE TABLE a AS SELECT {one}; CREATE TABLE b AS SELECT {other}")
    dredge.run("verify", "a", "b", code=code)


def test_repeated_rows_do_not_cancel_out(dredge):
    dredge.sql("CREATE TABLE a (x INT); CREATE TABLE b (x INT)")
    assert dredge.run("verify", "a", "b").row["rows_a"] == 0
    dredge.sql("INSERT INTO a VALUES (1), (1); INSERT INTO b VALUES (2), (2)")
    dredge.run("verify", "a", "b", code=7)


def test_a_wrong_request_is_not_a_difference(tables):
    assert "Did you mean `name`" in tables.run("verify", "a", "b", "--key", "nam", code=2).stderr
    assert "nowhere" in tables.run("verify", "a", "nowhere", code=2).stderr
    assert "no version 9" in tables.run("verify", "a@v9", "b", code=2).stderr
