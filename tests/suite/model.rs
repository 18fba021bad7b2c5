//! Random MERGEs, UPDATEs, DELETEs and OPTIMIZEs, against a list of rows and nested loops.

use crate::sandbox::Sandbox;
use dredge_common::Kind;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// The columns `k`, `v` and `p`.
type Row = [Option<i64>; 3];
const NO_ROW: Row = [None; 3];

/// SQL, and the same as a function of the target row and the source row.
type Condition = (&'static str, fn(Row, Row) -> bool);
/// `None` deletes.
type Action = (&'static str, fn(Row, Row) -> Option<Row>);

fn compare(a: Option<i64>, b: Option<i64>, holds: fn(&i64, &i64) -> bool) -> bool {
    a.zip(b).is_some_and(|(a, b)| holds(&a, &b))
}

const ON: &[Condition] = &[
    ("t.k = s.k", |t, s| compare(t[0], s[0], i64::eq)),
    ("s.k <=> t.k", |t, s| t[0] == s[0]),
    ("t.k = s.k AND t.p <=> s.p", |t, s| compare(t[0], s[0], i64::eq) && t[2] == s[2]),
    ("t.k = s.k + 1 AND t.v > 3", |t, s| compare(t[0], s[0].map(|k| k + 1), i64::eq) && t[1] > Some(3)),
    ("t.k = s.k AND s.v < 7 AND t.p IN (0, 2)", |t, s| {
        compare(t[0], s[0], i64::eq) && compare(s[1], Some(7), i64::lt) && matches!(t[2], Some(0 | 2))
    }),
    ("t.k >= s.k AND t.k < s.k + 2", |t, s| {
        compare(t[0], s[0], i64::ge) && compare(t[0], s[0].map(|k| k + 2), i64::lt)
    }),
    ("t.k = s.k OR t.k = s.v", |t, s| compare(t[0], s[0], i64::eq) || compare(t[0], s[1], i64::eq)),
];
const ON_TARGET: &[Condition] = &[
    ("t.v >= 5", |t, _| t[1] >= Some(5)),
    ("t.p IS NULL", |t, _| t[2].is_none()),
    ("NOT (t.k BETWEEN 10 AND 30)", |t, _| t[0].is_some_and(|k| !(10..=30).contains(&k))),
    ("t.p = 1 OR t.v <> 2", |t, _| t[2] == Some(1) || compare(t[1], Some(2), i64::ne)),
    ("t.p % 2 = 0 AND t.k NOT IN (3, 4, 5, 6)", |t, _| {
        t[2].is_some_and(|p| p % 2 == 0) && t[0].is_some_and(|k| !(3..=6).contains(&k))
    }),
];
const ON_SOURCE: &[Condition] =
    &[("s.v < 4", |_, s| compare(s[1], Some(4), i64::lt)), ("s.p IS NOT NULL", |_, s| s[2].is_some())];
const ON_BOTH: &[Condition] =
    &[("s.v > t.v", |t, s| compare(s[1], t[1], i64::gt)), ON_TARGET[0], ON_TARGET[1], ON_SOURCE[0]];

const UNMATCHED: &[Action] = &[
    ("DELETE", |_, _| None),
    ("UPDATE SET v = t.v + 1", |t, _| Some([t[0], t[1].map(|v| v + 1), t[2]])),
    ("UPDATE SET p = t.v % 3, v = NULL", |t, _| Some([t[0], None, t[1].map(|v| v % 3)])),
];
const MATCHED: &[Action] = &[
    UNMATCHED[0],
    UNMATCHED[1],
    ("UPDATE SET *", |_, s| Some(s)),
    ("UPDATE SET t.p = s.p", |t, s| Some([t[0], t[1], s[2]])),
];
const INSERTS: &[Action] =
    &[("INSERT *", |_, s| Some(s)), ("INSERT (v, k) VALUES (s.k, s.v)", |_, s| Some([s[1], s[0], None]))];

const LAYOUTS: &[&str] = &["", "PARTITIONED BY (p)"];
const FEATURES: &[&str] = &[
    "'delta.checkpointInterval' = '3'",
    "'delta.enableDeletionVectors' = 'true'",
    "'delta.columnMapping.mode' = 'id', 'delta.enableChangeDataFeed' = 'true'",
    "'delta.enableDeletionVectors' = 'true', 'delta.enableRowTracking' = 'true', 'delta.checkpointPolicy' = 'v2'",
];

fn shown(row: &Row, separator: &str) -> String {
    row.map(|value| value.map_or("NULL".into(), |value| value.to_string())).join(separator)
}

fn random_rows(random: &mut StdRng, most: usize) -> (Vec<Row>, String) {
    let low = random.random_range(0..30);
    let rows = (0..random.random_range(1..=most))
        .map(|_| [low..low + 20, 0..10, 0..3].map(|range| random.random_bool(0.9).then(|| random.random_range(range))));
    let rows: Vec<Row> = rows.collect();
    let values: Vec<String> = rows.iter().map(|row| format!("({})", shown(row, ", "))).collect();
    (
        rows,
        format!(
            "SELECT CAST(k AS INT) k, CAST(v AS INT) v, CAST(p AS INT) p FROM VALUES {} AS x(k, v, p)",
            values.join(", ")
        ),
    )
}

/// The clauses of one kind.
struct Clauses(Vec<(Option<Condition>, Action)>);

impl Clauses {
    fn random(random: &mut StdRng, least: usize, conditions: &[Condition], actions: &[Action]) -> Self {
        let count = random.random_range(least..=2);
        let clause = |number| {
            (
                (number < count || random.random()).then(|| *conditions.choose(random).unwrap()),
                *actions.choose(random).unwrap(),
            )
        };
        Self((1..=count).map(clause).collect())
    }

    fn sql(&self, when: &str) -> String {
        let condition =
            |condition: &Option<Condition>| condition.map(|(sql, _)| format!(" AND ({sql})")).unwrap_or_default();
        self.0.iter().map(|(test, (action, _))| format!(" WHEN {when}{} THEN {action}", condition(test))).collect()
    }

    /// `None` if no clause applies.
    fn apply(&self, target: Row, source: Row) -> Option<Option<Row>> {
        self.0
            .iter()
            .find(|(test, _)| test.is_none_or(|(_, holds)| holds(target, source)))
            .map(|(_, (_, action))| action(target, source))
    }
}

/// The statement, and the rows after it; `None` if it is ambiguous.
fn random_merge(random: &mut StdRng, table: &[Row]) -> (String, Option<Vec<Row>>) {
    let ((source, query), (on, matches)) = (random_rows(random, 6), *ON.choose(random).unwrap());
    let (matched, unmatched) =
        (Clauses::random(random, 0, ON_BOTH, MATCHED), Clauses::random(random, 0, ON_TARGET, UNMATCHED));
    let inserts =
        Clauses::random(random, usize::from(matched.0.is_empty() && unmatched.0.is_empty()), ON_SOURCE, INSERTS);
    let sql = format!(
        "MERGE INTO t USING ({query}) s ON {on}{}{}{}",
        matched.sql("MATCHED"),
        inserts.sql("NOT MATCHED"),
        unmatched.sql("NOT MATCHED BY SOURCE")
    );
    let tolerates_repeats = matches!(matched.0[..], [] | [(None, ("DELETE", _))]);
    let mut after = Vec::new();
    for &target in table {
        let partners: Vec<Row> = source.iter().copied().filter(|row| matches(target, *row)).collect();
        after.extend(match partners[..] {
            [_, _, ..] if !tolerates_repeats => return (sql, None),
            [partner, ..] => matched.apply(target, partner).unwrap_or(Some(target)),
            [] => unmatched.apply(target, NO_ROW).unwrap_or(Some(target)),
        });
    }
    let new = source.iter().filter(|row| !table.iter().any(|target| matches(*target, **row)));
    after.extend(new.filter_map(|row| inserts.apply(NO_ROW, *row).flatten()));
    (sql, Some(after))
}

fn random_statement(random: &mut StdRng, table: &[Row]) -> (String, Option<Vec<Row>>) {
    match random.random_range(0..10) {
        _ if table.len() < 8 || random.random_bool(0.15) => {
            let (rows, query) = random_rows(random, 25);
            (format!("INSERT INTO t {query}"), Some([table, &rows].concat()))
        }
        0 => ("OPTIMIZE t".into(), Some(table.to_vec())),
        1 => (
            "SET dredge.targetFileSize = 300; OPTIMIZE t ZORDER BY (k, v); RESET dredge.targetFileSize".into(),
            Some(table.to_vec()),
        ),
        2 | 3 => {
            let ((condition, holds), (action, change)) =
                (*ON_TARGET.choose(random).unwrap(), *UNMATCHED.choose(random).unwrap());
            let after =
                table.iter().filter_map(|row| if holds(*row, NO_ROW) { change(*row, NO_ROW) } else { Some(*row) });
            (
                format!(
                    "{} WHERE {condition}",
                    action.replace("DELETE", "DELETE FROM t").replace("UPDATE", "UPDATE t")
                ),
                Some(after.collect()),
            )
        }
        _ => random_merge(random, table),
    }
}

#[test]
fn random_statements_agree_with_the_model() {
    let (mut merges, mut refusals) = (0, 0);
    for seed in 0..64 {
        let mut random = StdRng::seed_from_u64(seed as u64);
        let mut sandbox = Sandbox::in_memory();
        sandbox.job(&format!(
            "CREATE TABLE t (k INT, v INT, p INT) {} TBLPROPERTIES ({})",
            LAYOUTS[seed % 2],
            FEATURES[seed / 2 % 4]
        ));
        let mut table = Vec::new();
        for _ in 0..20 {
            let (sql, expected) = random_statement(&mut random, &table);
            merges += usize::from(sql.starts_with("MERGE"));
            match (sandbox.run(&sql), expected) {
                (Ok((_, result)), Some(after)) => {
                    assert_eq!(
                        table.len() as u64 + result.num_inserted_rows - result.num_deleted_rows,
                        after.len() as u64,
                        "seed {seed}: {sql}"
                    );
                    table = after;
                }
                (Err(error), None) if error.kind == Kind::Data => refusals += 1,
                (outcome, expected) => panic!("seed {seed}: {sql}\ngave {outcome:?}\nexpected {expected:?}"),
            }
            let mut expected: Vec<String> = table.iter().map(|row| shown(row, " ")).collect();
            expected.sort();
            assert_eq!(sandbox.rows("SELECT * FROM t"), expected, "seed {seed}: {sql}");
        }
    }
    assert!(refusals > 10 && merges > 4 * refusals, "{refusals} of {merges} merges were ambiguous");
}
