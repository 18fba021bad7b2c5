//! Joins and large merges, in one process and on a cluster. `dredge.explainJoins` tells what happened,
//! and the rows are checked against a join worked out here.

mod merges;
mod queries;
mod spills;

use crate::cluster::{Cluster, Ended};
use crate::sandbox::Sandbox;
use std::collections::HashMap;
use std::process::{Child, Command, Stdio};

/// Every join is shuffled, in many small tasks.
const SHUFFLE: &str =
    "SET spark.sql.autoBroadcastJoinThreshold = -1; SET spark.sql.adaptive.advisoryPartitionSizeInBytes = 32768;";

/// A warehouse, and where its statements run.
struct Site {
    sandbox: Sandbox,
    memory: &'static str,
    cluster: Option<Cluster>,
}

impl Ended {
    #[track_caller]
    fn noted(&self, text: &str) -> &Self {
        assert!(self.errors.contains(text), "no '{text}' in {self:?}");
        self
    }

    /// The columns `n`, `a` and `b` of the only row.
    #[track_caller]
    fn sums(&self) -> [i64; 3] {
        ["n", "a", "b"].map(|name| self.rows[0][name].as_i64().unwrap_or(0))
    }

    fn plan(&self) -> String {
        self.rows.iter().map(|row| format!("{}\n", row["plan"].as_str().unwrap())).collect()
    }
}

impl Site {
    fn new(workers: usize, memory: &'static str) -> Self {
        let mut cluster = (workers > 0).then(|| Cluster::start(0, &["--memory", memory]));
        if let Some(cluster) = &mut cluster {
            (0..workers).for_each(|_| cluster.add_worker_with(&["--slots", "2", "--memory", memory]));
        }
        Self { sandbox: Sandbox::on_disk(), memory, cluster }
    }

    fn start(&self, arguments: &[&str]) -> Child {
        let arguments = [arguments, &["--set", "dredge.explainJoins=true"]].concat();
        if let Some(cluster) = &self.cluster {
            return cluster.spawn(&self.sandbox, &arguments);
        }
        let mut command = Command::new(env!("CARGO_BIN_EXE_dredge"));
        command.args(arguments).args(["--threads", "2", "--memory", self.memory, "--format", "json"]);
        command.args(["--warehouse", &self.sandbox.session.options.warehouse]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    #[track_caller]
    fn sql(&self, script: &str) -> Ended {
        let ran = Ended::from(self.start(&["sql", script]));
        assert_eq!(ran.code, Some(0), "{script}: {ran:?}");
        ran
    }

    /// Makes a table of 32 files, and returns its ids and keys.
    fn table(&mut self, name: &str, rows: i64, key: &str) -> Vec<Row> {
        let query = format!("SELECT id, CAST({key} AS BIGINT) AS k, id % 32 AS p FROM range({rows})");
        self.sandbox.job(&format!("CREATE TABLE {name} PARTITIONED BY (p) AS {query}"));
        self.rows_of(name)
    }

    fn rows_of(&mut self, name: &str) -> Vec<Row> {
        let rows = self.sandbox.run(&format!("SELECT id, k FROM {name}")).unwrap().0;
        rows.iter().map(|row| (row[0].parse().unwrap(), row[1].parse().ok())).collect()
    }
}

type Row = (i64, Option<i64>);

const KINDS: [&str; 7] = ["INNER", "LEFT", "RIGHT", "FULL", "LEFT SEMI", "LEFT ANTI", "EXISTS"];

/// Joins `l` to `r`. `EXISTS` stands for a subquery below an OR, which is planned as a mark join.
fn query(kind: &str, hint: &str, more: &str) -> String {
    let (head, on) = (format!("SELECT {hint} count(*) AS n, sum(l.id) AS a"), format!("l.k = r.k {more}"));
    match kind {
        "EXISTS" => format!("{head} FROM l WHERE l.id % 5 = 0 OR EXISTS (SELECT 1 FROM r WHERE {on})"),
        "LEFT SEMI" | "LEFT ANTI" => format!("{head} FROM l {kind} JOIN r ON {on}"),
        _ => format!("{head}, sum(r.id) AS b FROM l {kind} JOIN r ON {on}"),
    }
}

/// What [`query`] must give, if `more` is true of the ids of a pair.
fn expected(kind: &str, left: &[Row], right: &[Row], more: fn(i64, i64) -> bool) -> [i64; 3] {
    let mut by_key: HashMap<i64, Vec<i64>> = HashMap::new();
    right
        .iter()
        .filter_map(|(id, key)| key.zip(Some(*id)))
        .for_each(|(key, id)| by_key.entry(key).or_default().push(id));
    let (mut pairs, mut unmatched) =
        (Vec::new(), right.iter().map(|(id, _)| *id).collect::<std::collections::HashSet<_>>());
    for &(id, key) in left {
        let others = key.and_then(|key| by_key.get(&key)).into_iter().flatten().copied();
        let others: Vec<i64> = others.filter(|other| more(id, *other)).collect();
        others.iter().for_each(|other| _ = unmatched.remove(other));
        match (kind, others.is_empty()) {
            ("LEFT SEMI" | "EXISTS", false) | ("LEFT" | "FULL" | "LEFT ANTI", true) => pairs.push((id, 0)),
            ("EXISTS", true) if id % 5 == 0 => pairs.push((id, 0)),
            ("LEFT ANTI", false) => {}
            _ => pairs.extend(others.iter().map(|other| (id, *other))),
        }
    }
    pairs.extend(unmatched.into_iter().filter(|_| matches!(kind, "RIGHT" | "FULL")).map(|id| (0, id)));
    [pairs.len() as i64, pairs.iter().map(|pair| pair.0).sum(), pairs.iter().map(|pair| pair.1).sum()]
}

fn always(_: i64, _: i64) -> bool {
    true
}
