//! Replaces a call by its definition, or by the kernel of its name.

use super::definitions::{AGGREGATES, DEFINITIONS, ESTIMATES, FIELDS, MISLEADING, lists};
use super::expressions::{call, cast_to, plain_cast, text};
use super::select::{holds, is_random};
use crate::sql::{Expr, Source, columns};
use datafusion::sql::sqlparser::ast::{
    Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, Ident, NullTreatment,
    ObjectName, Value, visit_expressions_mut,
};
use dredge_common::schema::{Schema, Type};
use dredge_common::{Error, Kind, Result, fail};
use dredge_worker::functions::{Kernel, PREFIX};
use std::ops::ControlFlow;

/// In a definition, marks DataFusion's own function, which is not expanded again.
const NATIVE: &str = "native_";

pub fn name(function: &Function) -> String {
    function.name.to_string().to_lowercase()
}

/// Those that are defined here or have a kernel.
pub fn function_names() -> impl Iterator<Item = &'static str> {
    DEFINITIONS.iter().flat_map(|(names, ..)| names.split(' ')).chain(Kernel::all().map(Kernel::name))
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

/// The arguments, unless one is named or is `*`.
pub fn plain_arguments(function: &mut Function) -> Option<Vec<Expr>> {
    let count = if let FunctionArguments::List(list) = &function.args { list.args.len() } else { 0 };
    Some(arguments(function).into_iter().map(|argument| argument.clone()).collect::<Vec<_>>())
        .filter(|given| given.len() == count)
}

/// Gives a call, whose arguments are rewritten, the name that it has in a plan.
pub fn resolve(function: &mut Function) {
    let (name, count) = (name(function), arguments(function).len());
    if let Some(name) = name.strip_prefix(NATIVE) {
        function.name = ObjectName::from(vec![Ident::new(name)]);
    } else if let Some(kernel) = Kernel::named(name.trim_start_matches(PREFIX)).filter(|kernel| kernel.accepts(count))
        && let FunctionArguments::List(list) = &mut function.args
        && list.args.len() == count
    {
        function.name = ObjectName::from(vec![Ident::new(format!("{PREFIX}{}", kernel.name()))]);
        if kernel.is_zoned {
            list.args.insert(
                0,
                FunctionArg::Unnamed(FunctionArgExpr::Expr(plain_cast(Expr::value(Value::Null), "TIMESTAMP"))),
            );
        }
    }
}

pub fn literal(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Nested(inner) => literal(inner),
        Expr::Value(value) if let Value::SingleQuotedString(text) = &value.value => Some(text),
        _ => None,
    }
}

/// The definition of a field of EXTRACT, in which `_1` is the time.
pub fn field(name: &str) -> Option<&'static str> {
    FIELDS.iter().find(|(names, _)| lists(names, &name.to_lowercase())).map(|(_, sql)| *sql)
}

fn definition(name: &str, given: &[Expr], is_window: bool, source: &Source) -> Option<String> {
    let count = given.len();
    let each = |numbers: &mut dyn Iterator<Item = usize>, part: &dyn Fn(usize) -> String, separator: &str| {
        numbers.map(part).collect::<Vec<_>>().join(separator)
    };
    let listed = |start: usize, step: usize| each(&mut (start..=count).step_by(step), &|n| format!("_{n}"), ", ");
    Some(match (name, given) {
        ("coalesce", [_]) => "_1".into(),
        // As a CASE, its types are reconciled by Spark's rules.
        ("coalesce", [_, ..]) => {
            format!(
                "CASE {} ELSE _{count} END",
                each(&mut (1..count), &|n| format!("WHEN _{n} IS NOT NULL THEN _{n}"), " ")
            )
        }
        ("decode", [_, _, _, ..]) => {
            let branches = each(&mut (2..count).step_by(2), &|n| format!("WHEN _1 <=> _{n} THEN _{}", n + 1), " ");
            format!(
                "CASE {branches} ELSE {} END",
                if count.is_multiple_of(2) { format!("_{count}") } else { "NULL".into() }
            )
        }
        ("count", [_, _, ..]) => format!(
            "native_count(CASE WHEN {} THEN struct({}) END)",
            each(&mut (1..=count), &|n| format!("_{n} IS NOT NULL"), " AND "),
            each(&mut (1..=count), &|n| format!("_{n} AS c{n}"), ", ")
        ),
        ("map", _) if count.is_multiple_of(2) => {
            format!("map_from_arrays(array({}), array({}))", listed(1, 2), listed(2, 2))
        }
        // A window takes no ORDER BY among its arguments.
        ("max_by" | "min_by", [_, _]) if is_window => {
            format!("({}(CASE WHEN _2 IS NOT NULL THEN struct(_2 AS k, _1 AS v) END))['v']", &name[..3])
        }
        ("grouping_id", [_, ..]) => format!("bigint(native_grouping({}))", listed(1, 1)),
        ("elt", [_, _, ..]) => {
            let texts = each(&mut (2..=count), &|n| format!("dredge_as_text(_{n})"), ", ");
            format!("element_at(array({texts}), greatest(bigint(_1), bigint(_1) * 0))")
        }
        ("printf", _) => format!("format_string({})", listed(1, 1)),
        ("arrays_zip", [_, ..]) => {
            let label = |n: usize| match &given[n - 1] {
                Expr::Identifier(name) => source.spelled(name),
                Expr::CompoundIdentifier(parts) => source.spelled(&parts[parts.len() - 1]),
                _ => (n - 1).to_string(),
            };
            format!(
                "dredge_transform_fields(zip_arrays({}), ({}) -> struct({}))",
                listed(1, 1),
                each(&mut (1..=count), &|n| format!("z{n}"), ", "),
                each(&mut (1..=count), &|n| format!("z{n} AS {}", crate::sql::quote(&label(n))), ", ")
            )
        }
        ("date_part" | "datepart", [part, _]) => field(literal(part)?)?.replace("_1", "_2"),
        // With a number for its second argument, it is DataFusion's function of numbers.
        ("trunc", [_, unit]) if literal(unit).is_some() => "trunc_date(_1, _2)".into(),
        ("encode" | "decode", [_, format])
            if literal(format).is_some_and(|format| lists("hex base64 base64pad", format)) =>
        {
            format!("native_{name}(_1, _2)")
        }
        ("round", [_, digits])
            if holds(digits, |part| matches!(part, Expr::Identifier(_) | Expr::CompoundIdentifier(_))) =>
        {
            "native_round(_1, _2)".into()
        }
        ("to_binary", [_]) => "unhex(_1)".into(),
        ("to_binary", [_, format]) => match literal(format)?.to_lowercase().as_str() {
            "hex" => "unhex(_1)".into(),
            "base64" => "unbase64(_1)".into(),
            "utf-8" | "utf8" => "binary(_1)".into(),
            _ => return None,
        },
        _ => {
            DEFINITIONS.iter().find(|(names, takes, _)| *takes == count && lists(names, name))?.2.replace("$name", name)
        }
    })
}

/// Turns the text of a type into a null of that type.
fn read_type(name: &str, given: &mut [Expr]) -> Result<()> {
    let (("from_json", [_, kind, ..]) | ("variant_get" | "try_variant_get", [_, _, kind])) = (name, given) else {
        return Ok(());
    };
    let Some(written) = literal(kind) else { fail!(Request, "the type given to {name} must be a literal string") };
    let fields =
        || if written.trim_start().starts_with('{') { Schema::parse(written) } else { columns::parse_schema(written) };
    let read = columns::parse_type(written).or_else(|_| fields().map(|schema| Type::Struct(schema.0)));
    *kind = cast_to(Expr::value(Value::Null), &read.map_err(|error| Error::new(Kind::Request, error).within(name))?);
    Ok(())
}

/// `first(x, true)` is `first(x) IGNORE NULLS`, and WITHIN GROUP orders what `listagg` joins.
fn read_modifiers(function: &mut Function) -> Result<()> {
    let name = name(function);
    let FunctionArguments::List(list) = &mut function.args else { return Ok(()) };
    if lists("first last first_value last_value any_value", &name) && list.args.len() == 2 {
        match list.args.remove(1).to_string().as_str() {
            "true" => function.null_treatment = Some(NullTreatment::IgnoreNulls),
            "false" => {}
            _ => fail!(Request, "the second argument of {name} is true or false"),
        }
    } else if lists("listagg string_agg", &name) && !function.within_group.is_empty() {
        list.clauses.push(FunctionArgumentClause::OrderBy(std::mem::take(&mut function.within_group)));
    } else if let ("percentile_cont", [key]) = (name.as_str(), &mut function.within_group[..]) {
        key.expr = call("double", vec![key.expr.clone()]);
    }
    Ok(())
}

/// An expression in which `_1` stands for the first of `given`.
pub fn filled(sql: &str, given: &[Expr]) -> Result<Expr> {
    filled_like(sql, given, None)
}

fn filled_like(sql: &str, given: &[Expr], outer: Option<&Function>) -> Result<Expr> {
    let source = Source::single(sql)?;
    let is_repeated = |at: usize| source.words().filter(|word| *word == format!("_{}", at + 1)).count() > 1;
    if let Some(at) = (0..given.len()).find(|at| holds(&given[*at], is_random) && is_repeated(*at))
        && !source.words().any(|word| lists(AGGREGATES, word.trim_start_matches(NATIVE)))
    {
        // As the parameter of a lambda, a random value is drawn once.
        let (name, mut rest) = (format!("__dredge_drawn_{at}_{}", sql.len()), given.to_vec());
        let drawn = std::mem::replace(&mut rest[at], Expr::Identifier(Ident::new(&name)));
        return filled(&format!("transform(array(_1), {name} -> _2)[0]"), &[drawn, filled_like(sql, &rest, outer)?]);
    }
    let mut expr = source.parser().parse_expr().map_err(Error::internal)?;
    let _ = visit_expressions_mut(&mut expr, |part| {
        match part {
            Expr::Identifier(placeholder)
                if let Some(Ok(number)) = placeholder.value.strip_prefix('_').map(str::parse::<usize>) =>
            {
                *part = given[number - 1].clone();
            }
            Expr::Struct { values, .. } => {
                *part = call("named_struct", super::expressions::named_fields(values, &source))
            }
            Expr::Function(inner)
                if let Some(outer) = outer.filter(|_| lists(AGGREGATES, name(inner).trim_start_matches(NATIVE))) =>
            {
                if let (FunctionArguments::List(own), FunctionArguments::List(outer)) = (&mut inner.args, &outer.args) {
                    own.duplicate_treatment = outer.duplicate_treatment;
                    own.clauses.extend(outer.clauses.clone());
                }
                *inner = Function { name: inner.name.clone(), args: inner.args.clone(), ..outer.clone() };
            }
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    // The visitor has entered the root already, and would not look at it again.
    Ok(Expr::Nested(expr.into()))
}

/// What a call stands for, if it has a definition. The result is rewritten in its turn.
pub fn expand(function: &mut Function, source: &Source, zone: &str) -> Result<Option<Expr>> {
    read_modifiers(function)?;
    let name = name(function);
    let Some(mut given) = plain_arguments(function) else { return Ok(None) };
    if name == "current_timezone" {
        return Ok(Some(text(zone)));
    } else if let Some((_, exact)) = ESTIMATES.iter().find(|(names, _)| lists(names, &name)) {
        fail!(Request, "{name} is not supported, since its estimate would not be Spark's; use {exact}");
    }
    let Some(sql) = definition(&name, &given, function.over.is_some(), source) else {
        if lists(MISLEADING, &name) && !Kernel::named(&name).is_some_and(|kernel| kernel.accepts(given.len())) {
            fail!(Request, "this use of {name} is not supported, since its result would not be Spark's");
        }
        return Ok(None);
    };
    read_type(&name, &mut given)?;
    filled_like(&sql, &given, Some(function)).map(Some)
}
