//! `JOIN … USING (k)`, as a join with ON.
//!
//! DataFusion takes the shared column from whichever side's name sorts first, even in rows that have
//! no such side. In Spark it is the left side's, the right side's or either's, by the kind of join, and
//! `*` puts it first.

use super::expressions::call;
use super::select::{alone, query_of, relation_of};
use super::{alias, name_of};
use crate::sql::{Expr, Query, Source, TableFactor, quote};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Ident, JoinConstraint, JoinOperator, Select, SelectItem, TableWithJoins, VisitMut, VisitorMut,
};
use dredge_common::{Error, Result, fail};
use std::ops::ControlFlow;

#[derive(Default)]
struct Shared {
    /// What each shared name stands for, in the order of `*`.
    columns: Vec<(Ident, Expr)>,
    /// Each relation whose columns `*` gives, with those that it shares.
    relations: Vec<(String, Vec<String>)>,
    /// How many subqueries deep a visit is.
    depth: usize,
}

impl Shared {
    fn meaning(&self, name: &Ident) -> Option<Expr> {
        self.columns.iter().find(|(shared, _)| shared.value == name.value).map(|(_, meaning)| meaning.clone())
    }

    fn add_relation(&mut self, relation: &mut TableFactor) -> String {
        let name = name_of(relation).unwrap_or_else(|| format!("__dredge_side_{}", self.relations.len()));
        if let TableFactor::Derived { alias: own @ None, .. } = relation {
            *own = Some(alias(&name));
        }
        self.relations.push((name.clone(), Vec::new()));
        name
    }

    fn add_joins(&mut self, table: &mut TableWithJoins) -> Result<()> {
        use JoinOperator::*;
        let (first, leftmost) = (self.relations.len(), self.add_relation(&mut table.relation));
        for join in &mut table.joins {
            let kind = join.join_operator.clone();
            let (Join(constraint)
            | Inner(constraint)
            | Left(constraint)
            | LeftOuter(constraint)
            | Right(constraint)
            | RightOuter(constraint)
            | FullOuter(constraint)
            | CrossJoin(constraint)) = &mut join.join_operator
            else {
                continue;
            };
            let right = self.add_relation(&mut join.relation);
            let names = match constraint {
                JoinConstraint::Using(names) => names,

                _ => continue,
            };
            let mut terms = Vec::new();
            for name in names.iter().rev().filter_map(|name| name.0.last()?.as_ident()) {
                let of =
                    |relation: &str| Expr::CompoundIdentifier(vec![Ident::with_quote('`', relation), name.clone()]);
                // A name that no earlier join shares is looked for in the first relation.
                let left = self.meaning(name).unwrap_or_else(|| of(&leftmost));
                if self.meaning(name).is_none() {
                    self.relations[first].1.push(quote(&name.value));
                }
                self.relations.last_mut().into_iter().for_each(|(_, shared)| shared.push(quote(&name.value)));
                terms.push(Expr::BinaryOp {
                    left: left.clone().into(),
                    op: BinaryOperator::Eq,
                    right: of(&right).into(),
                });
                let meaning = match kind {
                    Right(_) | RightOuter(_) => of(&right),
                    FullOuter(_) => call("coalesce", vec![left, of(&right)]),
                    _ => left,
                };
                self.columns.retain(|(shared, _)| shared.value != name.value);
                self.columns.insert(0, (name.clone(), meaning));
            }
            let all = terms.into_iter().reduce(|a, b| Expr::BinaryOp {
                left: a.into(),
                op: BinaryOperator::And,
                right: b.into(),
            });
            *constraint = all.map_or(JoinConstraint::None, JoinConstraint::On);
        }
        Ok(())
    }

    fn items(&self, item: SelectItem) -> Result<Vec<SelectItem>> {
        let named = |name: &Ident, expr: Expr| match expr {
            Expr::CompoundIdentifier(_) => SelectItem::UnnamedExpr(expr),
            _ => SelectItem::ExprWithAlias { expr, alias: name.clone() },
        };
        let rest = |(relation, shared): &(String, Vec<String>)| {
            let except = if shared.is_empty() { String::new() } else { format!("EXCEPT ({})", shared.join(", ")) };
            Source::single(&format!("{}.* {except}", quote(relation)))?
                .parser()
                .parse_select_item()
                .map_err(Error::internal)
        };
        match &item {
            SelectItem::UnnamedExpr(Expr::Identifier(name)) if let Some(meaning) = self.meaning(name) => {
                Ok(vec![named(name, meaning)])
            }
            SelectItem::Wildcard(options) if options.opt_except.is_some() => {
                fail!(Request, "* EXCEPT does not go with a join that has USING; use ON")
            }
            SelectItem::Wildcard(_) => self
                .columns
                .iter()
                .map(|(name, meaning)| Ok(named(name, meaning.clone())))
                .chain(self.relations.iter().map(rest))
                .collect(),
            _ => Ok(vec![item]),
        }
    }
}

impl VisitorMut for Shared {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Expr::Identifier(name) = expr
            && let Some(meaning) = self.meaning(name).filter(|_| self.depth == 0)
        {
            *expr = meaning;
        }
        ControlFlow::Continue(())
    }
}

impl super::Rewriter<'_> {
    /// Makes each NATURAL JOIN one with USING.
    pub(super) fn name_shared_columns(&mut self, table: &mut TableWithJoins) -> Result<()> {
        use JoinOperator::*;
        for at in 0..table.joins.len() {
            let (before, rest) = table.joins.split_at_mut(at);
            if let Join(own) | Inner(own) | Left(own) | LeftOuter(own) | Right(own) | RightOuter(own) | FullOuter(own) =
                &mut rest[0].join_operator
                && *own == JoinConstraint::Natural
            {
                let left = TableWithJoins { relation: table.relation.clone(), joins: before.to_vec() };
                let mut names = self.column_names(relation_of(query_of(Vec::new(), vec![left])?, None))?;
                let right = self.column_names(alone(rest[0].relation.clone()))?;
                names.retain(|name| right.contains(name));
                *own = JoinConstraint::Using(names.into_iter().map(|name| vec![super::exact(name)].into()).collect());
            }
        }
        Ok(())
    }
}

/// A semi or an anti join is a left one, and a comma binds as tightly as an outer join after it.
pub fn adjust_joins(select: &mut Select) {
    use JoinOperator::*;
    for join in select.from.iter_mut().flat_map(|table| &mut table.joins) {
        match &join.join_operator {
            Semi(constraint) => join.join_operator = LeftSemi(constraint.clone()),
            Anti(constraint) => join.join_operator = LeftAnti(constraint.clone()),
            _ => {}
        }
    }
    let mut later = select.from.iter().skip(1).flat_map(|table| &table.joins);
    if later.any(|join| matches!(join.join_operator, Right(_) | RightOuter(_) | FullOuter(_))) {
        for TableWithJoins { relation, joins } in select.from.split_off(1) {
            let crossed = ast::Join { relation, global: false, join_operator: CrossJoin(JoinConstraint::None) };
            select.from[0].joins.extend([crossed].into_iter().chain(joins));
        }
    }
}

pub fn rewrite(select: &mut Select) -> Result<()> {
    if select.from.iter().all(|table| table.joins.is_empty()) {
        return Ok(());
    }
    let (mut shared, mut from) = (Shared::default(), select.from.clone());
    from.iter_mut().try_for_each(|table| shared.add_joins(table))?;
    if shared.columns.is_empty() {
        return Ok(());
    }
    select.from = from;
    shared.relations.extend(select.lateral_views.iter().map(|view| (super::generators::view_name(view), Vec::new())));
    select.projection =
        select.projection.drain(..).map(|item| shared.items(item)).collect::<Result<Vec<_>>>()?.concat();
    let _ = select.visit(&mut shared);
    Ok(())
}
