//! Spark's functions that DataFusion lacks, or has with another meaning, as expressions that it has.

use super::expressions::text;
use super::patterns;
use crate::sql::{Expr, Source};
use datafusion::sql::sqlparser::ast::{
    Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, NullTreatment, ObjectName, Value,
    visit_expressions_mut,
};
use dredge_common::{Error, Result, fail};
use std::ops::ControlFlow;

/// In a definition, marks DataFusion's own function, which is not expanded again.
const NATIVE: &str = "native_";

/// Names, the number of arguments, and a definition in which `_1` stands for the first of them. The
/// aggregates in a definition take over the call's DISTINCT, FILTER and OVER.
const DEFINITIONS: &[(&str, usize, &str)] = &[
    ("sum", 1, "dredge_sum_result(native_sum(dredge_sum_input(_1)))"),
    ("avg mean", 1, "dredge_average(sum(dredge_average_input(_1)) / native_count(_1), sum(dredge_average_input(_1)))"),
    ("array_agg", 1, "native_collect_list(_1)"),
    ("count_if", 1, "native_count(CASE WHEN _1 THEN 1 END)"),
    ("every", 1, "native_bool_and(_1)"),
    ("any some", 1, "native_bool_or(_1)"),
    ("first any_value", 1, "native_first_value(_1)"),
    ("last", 1, "native_last_value(_1)"),
    ("row_number", 0, "CAST(native_row_number() AS INT)"),
    ("rank", 0, "CAST(native_rank() AS INT)"),
    ("dense_rank", 0, "CAST(native_dense_rank() AS INT)"),
    ("nvl ifnull", 2, "coalesce(_1, _2)"),
    ("nvl2", 3, "CASE WHEN _1 IS NOT NULL THEN _2 ELSE _3 END"),
    ("if iff", 3, "CASE WHEN _1 THEN _2 ELSE _3 END"),
    ("isnull", 1, "_1 IS NULL"),
    ("isnotnull", 1, "_1 IS NOT NULL"),
    ("string", 1, "CAST(_1 AS STRING)"),
    ("boolean", 1, "CAST(_1 AS BOOLEAN)"),
    ("int", 1, "CAST(_1 AS INT)"),
    ("bigint", 1, "CAST(_1 AS BIGINT)"),
    ("float", 1, "CAST(_1 AS FLOAT)"),
    ("double", 1, "CAST(_1 AS DOUBLE)"),
    ("date to_date", 1, "CAST(_1 AS DATE)"),
    ("timestamp to_timestamp", 1, "CAST(_1 AS TIMESTAMP)"),
    ("negative", 1, "-_1"),
    ("mod", 2, "_1 % _2"),
    ("try_divide", 2, "CASE WHEN _2 <> 0 THEN _1 / _2 END"),
    ("sign", 1, "signum(CAST(_1 AS DOUBLE))"),
    ("abs", 1, "CASE WHEN _1 < 0 THEN -_1 ELSE _1 END"),
    ("log ln", 1, "CASE WHEN _1 > 0 THEN native_ln(CAST(_1 AS DOUBLE)) END"),
    ("log2", 1, "CASE WHEN _1 > 0 THEN native_log2(CAST(_1 AS DOUBLE)) END"),
    ("log10", 1, "CASE WHEN _1 > 0 THEN native_log10(CAST(_1 AS DOUBLE)) END"),
    ("rand", 0, "random()"),
    ("current_date curdate", 0, "CAST(now() AS DATE)"),
    ("year", 1, "CAST(date_part('year', dredge_temporal(_1)) AS INT)"),
    ("quarter", 1, "CAST(date_part('quarter', dredge_temporal(_1)) AS INT)"),
    ("month", 1, "CAST(date_part('month', dredge_temporal(_1)) AS INT)"),
    ("day dayofmonth", 1, "CAST(date_part('day', dredge_temporal(_1)) AS INT)"),
    ("dayofyear", 1, "CAST(date_part('doy', dredge_temporal(_1)) AS INT)"),
    ("dayofweek", 1, "CAST(date_part('dow', dredge_temporal(_1)) AS INT)"),
    ("weekofyear", 1, "CAST(date_part('week', dredge_temporal(_1)) AS INT)"),
    ("hour", 1, "CAST(date_part('hour', dredge_temporal(_1)) AS INT)"),
    ("minute", 1, "CAST(date_part('minute', dredge_temporal(_1)) AS INT)"),
    ("second", 1, "CAST(date_part('second', dredge_temporal(_1)) AS INT)"),
    ("date_trunc", 2, "native_date_trunc(_1, CAST(_2 AS TIMESTAMP))"),
    ("date_add dateadd", 2, "native_date_add(CAST(_1 AS DATE), _2)"),
    ("date_sub", 2, "native_date_sub(CAST(_1 AS DATE), _2)"),
    ("datediff date_diff", 2, "native_date_diff(CAST(_1 AS DATE), CAST(_2 AS DATE))"),
    ("add_months", 2, "native_add_months(CAST(_1 AS DATE), _2)"),
    ("last_day", 1, "native_last_day(CAST(_1 AS DATE))"),
    ("timestamp_seconds", 1, "CAST(_1 AS TIMESTAMP)"),
    ("timestamp_millis", 1, "CAST(_1 * 0.001 AS TIMESTAMP)"),
    ("timestamp_micros", 1, "CAST(_1 * 0.000001 AS TIMESTAMP)"),
    ("unix_timestamp to_unix_timestamp", 1, "CAST(CAST(_1 AS TIMESTAMP) AS BIGINT)"),
    ("unix_timestamp to_unix_timestamp", 2, "CAST(to_timestamp(_1, _2) AS BIGINT)"),
    ("from_unixtime", 1, "CAST(CAST(CAST(_1 AS BIGINT) AS TIMESTAMP) AS STRING)"),
    ("from_unixtime", 2, "date_format(CAST(CAST(_1 AS BIGINT) AS TIMESTAMP), _2)"),
    ("date_format", 2, "native_to_char(CAST(_1 AS TIMESTAMP), _2)"),
    ("to_date", 2, "CAST(to_timestamp(_1, _2) AS DATE)"),
    ("to_timestamp", 2, "CAST(dredge_parse_time(CAST(_1 AS STRING), _2) AS TIMESTAMP)"),
    ("left", 2, "native_left(CAST(_1 AS STRING), CASE WHEN _2 < 0 THEN 0 ELSE _2 END)"),
    ("right", 2, "native_right(CAST(_1 AS STRING), CASE WHEN _2 < 0 THEN 0 ELSE _2 END)"),
    ("replace", 2, "replace(_1, _2, '')"),
    ("locate position", 2, "strpos(_2, _1)"),
    ("ltrim", 2, "native_ltrim(_2, _1)"),
    ("rtrim", 2, "native_rtrim(_2, _1)"),
    ("lcase", 1, "lower(_1)"),
    ("ucase", 1, "upper(_1)"),
    ("initcap", 1, "dredge_initcap(CAST(_1 AS STRING))"),
    ("startswith", 2, "starts_with(_1, _2)"),
    ("endswith", 2, "ends_with(_1, _2)"),
    ("regexp_replace", 3, "native_regexp_replace(_1, _2, _3, 'g')"),
    ("size cardinality array_size", 1, "CASE WHEN _1 IS NOT NULL THEN native_size(_1) END"),
    ("array_remove", 2, "array_remove_all(_1, _2)"),
    ("explode", 1, "unnest(_1)"),
];

/// DataFusion's functions of these names would give other results than Spark's.
const MISLEADING: &[&str] = &[
    "to_char",
    "to_date",
    "to_timestamp",
    "date_format",
    "from_unixtime",
    "regexp_replace",
    "ltrim",
    "rtrim",
    "element_at",
    "array_position",
    "array_sort",
];

const AGGREGATES: &[&str] = &[
    "sum",
    "count",
    "collect_list",
    "bool_and",
    "bool_or",
    "first_value",
    "last_value",
    "row_number",
    "rank",
    "dense_rank",
];

pub fn name(function: &Function) -> String {
    function.name.to_string().to_lowercase()
}

pub fn arguments(function: &mut Function) -> Vec<&mut Expr> {
    let FunctionArguments::List(list) = &mut function.args else { return Vec::new() };
    list.args
        .iter_mut()
        .filter_map(
            |argument| if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument { Some(expr) } else { None },
        )
        .collect()
}

/// Called once a call's arguments are rewritten.
pub fn unmark(function: &mut Function) {
    if let Some(name) = name(function).strip_prefix(NATIVE) {
        function.name = ObjectName::from(vec![Ident::new(name)]);
    }
}

fn definition(name: &str, count: usize) -> Option<String> {
    let listed = |start: usize, step: usize| {
        (start..=count).step_by(step).map(|number| format!("_{number}")).collect::<Vec<_>>()
    };
    match name {
        // As a CASE, its types are reconciled by Spark's rules.
        "coalesce" if count > 1 => {
            let branches: String =
                (1..count).map(|number| format!("WHEN _{number} IS NOT NULL THEN _{number} ")).collect();
            Some(format!("CASE {branches}ELSE _{count} END"))
        }
        "map" if count.is_multiple_of(2) => Some(format!(
            "map_from_arrays(make_array({}), make_array({}))",
            listed(1, 2).join(", "),
            listed(2, 2).join(", ")
        )),
        _ => DEFINITIONS
            .iter()
            .find(|(names, takes, _)| *takes == count && names.split(' ').any(|known| known == name))
            .map(|(.., sql)| sql.to_string()),
    }
}

/// Turns Java's patterns into the ones that Rust's libraries read.
fn translate_patterns(name: &str, arguments: &mut [Expr]) -> Result<()> {
    let (pattern, translate): (_, fn(&str) -> Result<String>) = match (name, arguments) {
        ("date_format" | "to_timestamp", [_, pattern]) => (pattern, patterns::time),
        ("regexp_replace", [_, _, replacement]) => (replacement, patterns::replacement),
        _ => return Ok(()),
    };
    let mut literal = &*pattern;
    while let Expr::Nested(inner) = literal {
        literal = inner;
    }
    match literal {
        Expr::Value(value) if let Value::SingleQuotedString(java) = &value.value => *pattern = text(translate(java)?),
        _ => fail!(Request, "the last argument of {name} must be a literal string"),
    }
    Ok(())
}

/// `first(x, true)` is `first(x) IGNORE NULLS`.
fn read_null_flag(function: &mut Function) -> Result<()> {
    let is_picker = ["first", "last", "first_value", "last_value", "any_value"].contains(&name(function).as_str());
    if let FunctionArguments::List(list) = &mut function.args
        && let Some(flag) = (is_picker && list.args.len() == 2).then(|| list.args.remove(1))
    {
        match flag.to_string().as_str() {
            "true" => function.null_treatment = Some(NullTreatment::IgnoreNulls),
            "false" => {}
            _ => fail!(Request, "the second argument of {} is true or false", function.name),
        }
    }
    Ok(())
}

/// What a call stands for, if it has a definition. The result is rewritten in its turn.
pub fn expand(function: &mut Function) -> Result<Option<Expr>> {
    read_null_flag(function)?;
    let name = name(function);
    let mut given: Vec<Expr> = arguments(function).into_iter().map(|argument| argument.clone()).collect();
    let Some(sql) = definition(&name, given.len()) else {
        if MISLEADING.contains(&name.as_str()) && !(name.ends_with("trim") && given.len() == 1) {
            fail!(Request, "this use of {name} is not supported, since its result would not be Spark's");
        }
        return Ok(None);
    };
    translate_patterns(&name, &mut given)?;
    let mut expr = Source::single(&sql)?.parser().parse_expr().map_err(Error::internal)?;
    let _ = visit_expressions_mut(&mut expr, |part| {
        match part {
            Expr::Identifier(placeholder)
                if let Some(Ok(number)) = placeholder.value.strip_prefix('_').map(str::parse::<usize>) =>
            {
                *part = Expr::Nested(given[number - 1].clone().into());
            }
            Expr::Function(inner) if AGGREGATES.contains(&self::name(inner).trim_start_matches(NATIVE)) => {
                if let (FunctionArguments::List(own), FunctionArguments::List(outer)) =
                    (&mut inner.args, &function.args)
                {
                    (own.duplicate_treatment, own.clauses) = (outer.duplicate_treatment, outer.clauses.clone());
                }
                *inner = Function { name: inner.name.clone(), args: inner.args.clone(), ..function.clone() };
            }
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(Some(Expr::Nested(expr.into())))
}
