//! Joins and groupings that are larger than the memory.

use super::{Ended, KINDS, Site, always, expected, query};

#[test]
fn a_join_larger_than_memory_spills() {
    for workers in [0, 2] {
        let mut site = Site::new(workers, "4mb");
        let left = site.table("l", 120_000, "CASE WHEN id % 3 = 0 THEN NULL WHEN id % 3 = 1 THEN 7 ELSE id END");
        let right = site.table("r", 100_000, "CASE WHEN id % 3 = 0 THEN NULL ELSE id + 1 END");
        let hints = if workers == 0 { ["", "/*+ SHUFFLE_HASH(l) */", "/*+ BROADCAST(r) */"].as_slice() } else { &[""] };
        for (kind, hint) in KINDS.into_iter().zip(hints.iter().cycle()) {
            let ran = site.sql(&query(kind, hint, ""));
            assert_eq!(ran.sums(), expected(kind, &left, &right, always), "{kind} {hint}");
            assert!(workers > 0 || ran.errors.contains("spilled both sides"), "{kind} {hint}: {ran:?}");
        }
    }
}

#[test]
fn one_key_larger_than_memory_on_both_sides_is_joined_in_parts() {
    let mut site = Site::new(0, "4mb");
    let rows = "SELECT id, 1 AS k, repeat(md5(CAST(id AS STRING)), 200) AS pad, id % 8 AS p FROM range(320)";
    site.sandbox
        .job(&format!("CREATE TABLE l PARTITIONED BY (p) AS {rows}; CREATE TABLE r PARTITIONED BY (p) AS {rows}"));
    let (rows, more) = (Vec::from_iter((0..320).map(|id| (id, Some(1)))), "AND l.pad != r.pad AND l.id > r.id + 100");
    for kind in KINDS {
        let ran = Ended::from(site.start(&["sql", &query(kind, "", more)]));
        if kind == "FULL" {
            assert_eq!(ran.noted("raise --memory").code, Some(1));
        } else {
            assert_eq!(ran.noted("spilled").sums(), expected(kind, &rows, &rows, |l, r| l > r + 100), "{kind}");
        }
    }
}

#[test]
fn a_join_on_ids_spills_only_the_hashed_side_while_the_other_is_in_order() {
    let mut site = Site::new(0, "16mb");
    let mut table = |name: &str, rows: i64, key: &str| {
        let query = format!("SELECT id, CAST({key} AS INT) AS k FROM range({rows}) ORDER BY id");
        site.sandbox.job(&format!("CREATE OR REPLACE TABLE {name} AS {query}"));
        site.rows_of(name)
    };
    // Keys below zero, a gap that leaves whole runs empty, and a few that come twice.
    let right = table("r", 200_000, "IF(id < 90000, 2 * id - 70000, 2 * id) - IF(id % 1000 = 0, 2, 0)");
    let lefts = [
        ("ordered", "id - 80000"),
        ("scattered", "IF(id < 250000, id, pmod(xxhash64(id), 400000))"),
        ("holed", "IF(id > 300000 AND id % 9 = 0, NULL, id)"),
    ];
    for (name, left) in lefts.map(|(name, key)| (name, table(name, 500_000, key))) {
        for kind in KINDS {
            let ran = site.sql(&format!("CREATE TEMPORARY VIEW l AS SELECT * FROM {name}; {}", query(kind, "", "")));
            assert_eq!(ran.sums(), expected(kind, &left, &right, always), "{name} {kind}");
            if kind == "INNER" {
                let has_spilled_both = ran.noted("by ranges of its key").errors.contains("spilled both sides");
                assert_eq!(has_spilled_both, name != "ordered", "{name}: {ran:?}");
            }
        }
    }
}

#[test]
fn more_groups_than_fit_in_memory_are_each_given_once() {
    let (small, large) = (Site::new(0, "32mb"), Site::new(0, "2gb"));
    // The rows of a group come together, far apart, first one way and then the other, and in few groups.
    for key in ["id DIV 4", "id % 500000", "IF(id % 1000000 < 700000, id DIV 4, id)", "nullif(id % 60000, 7)"] {
        let groups = format!(
            "SELECT {key} AS k, concat('a name longer than a view ', ({key}) % 3) AS s, count(*) AS c, max(id) AS m \
             FROM range(2000000) GROUP BY 1, 2"
        );
        let sums =
            format!("SELECT count(*) AS n, sum(c) AS a, sum(pmod(xxhash64(k, s, c, m), 1000003)) AS b FROM ({groups})");
        let expected = large.sql(&sums).sums();
        assert_eq!((small.sql(&sums).sums(), expected[1]), (expected, 2_000_000), "{key}");
    }
}
