//! Delta Spark's SQL, on DataFusion.
//!
//! A script is cut into [`Source`]s, whose names are all folded to lower case; the spelling is looked
//! up again, by position, for paths and for the columns of a result. Statements are parsed here,
//! queries and expressions by `sqlparser`. Before DataFusion plans a query, `rewrite` gives it Spark's
//! meaning where the two differ, with the help of `functions`; afterwards `coerce` sees to types.

mod coerce;
mod columns;
mod dialect;
mod engine;
mod factors;
pub mod functions;
mod lambdas;
mod parse;
mod planner;
mod relations;
mod rewrite;
mod source;
mod spelling;
mod statement;
mod subqueries;

pub use coerce::has_subquery;
pub use columns::{parse_column_list, parse_schema};
pub use datafusion::sql::sqlparser::ast::{Expr, Query, TableFactor};
pub use engine::{Engine, runtime};
pub use parse::{columns_read, parse};
pub use planner::Planner;
pub use relations::Memo;
pub use rewrite::cast_to;
pub use source::{Source, quote, split};
pub use statement::*;
