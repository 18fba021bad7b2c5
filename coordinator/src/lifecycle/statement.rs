//! The statements of a table's life, as parsed.

use super::Sweep;
use crate::job::Job;
use crate::sql::{Expr, IfExists, Query, TableName};
use dredge_common::schema::Field;
use dredge_proto::Version;

pub enum Lifecycle {
    Describe {
        table: TableName,
        column: Option<Vec<String>>,
        is_extended: bool,
    },
    DescribeQuery(Box<Query>),
    /// Plain files, as a FROM clause names them.
    DescribeRelation(String),
    ShowTables {
        database: Vec<String>,
        pattern: Option<String>,
    },
    ShowColumns(TableName),
    ShowProperties(TableName, Option<String>),
    Drop {
        table: TableName,
        if_exists: bool,
    },
    DropView {
        name: String,
        if_exists: bool,
    },
    Generate(TableName),
    /// With `DRY RUN`, it lists the files.
    Vacuum(TableName, Sweep),
    /// Those that make one commit, through the job driver.
    Job(TableName, Box<dyn Job>),
}

impl Lifecycle {
    pub fn writes(&self) -> bool {
        match self {
            Self::Vacuum(_, sweep) => !sweep.is_dry,
            other => matches!(other, Self::Drop { .. } | Self::Generate(_) | Self::Job(..)),
        }
    }
}

pub enum AsOf {
    Version(Version),
    Time(Box<Expr>),
}

pub struct Truncate;

pub struct Restore(pub AsOf);

pub struct CloneTable {
    pub if_exists: IfExists,
    pub is_deep: bool,
    pub source: TableName,
    pub as_of: Option<AsOf>,
    pub properties: Vec<(String, String)>,
}

pub struct Convert {
    pub partition_by: Vec<Field>,
    pub collects_stats: bool,
}

pub enum Alter {
    SetProperties(Vec<(String, String)>),
    UnsetProperties {
        names: Vec<String>,
        if_exists: bool,
    },
    AddColumns(Vec<NewColumn>),
    DropColumns {
        paths: Vec<Vec<String>>,
        if_exists: bool,
    },
    RenameColumn(Vec<String>, String),
    ChangeColumns(Vec<(Vec<String>, Vec<Edit>)>),
    /// Its name, and its condition as written.
    AddConstraint(String, String),
    DropConstraint {
        name: String,
        if_exists: bool,
    },
    /// No columns for `NONE`.
    ClusterBy(Vec<Vec<String>>),
}

pub struct NewColumn {
    /// The path of the struct that gets it; empty for the table itself.
    pub parent: Vec<String>,
    pub field: Field,
    pub position: Option<Position>,
}

pub enum Position {
    First,
    After(String),
}

pub enum Edit {
    /// A field, since that carries the length of a CHAR or VARCHAR.
    Type(Field),
    Comment(String),
    Position(Position),
    Nullable(bool),
    Default(Option<String>),
    SyncIdentity,
}

impl std::fmt::Display for Position {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::First => f.write_str("FIRST"),
            Self::After(name) => write!(f, "AFTER {name}"),
        }
    }
}
