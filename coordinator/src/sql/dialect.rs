//! The grammar of Spark's queries, as switches of `sqlparser`.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr};
use datafusion::sql::sqlparser::dialect::{DatabricksDialect, Dialect};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};

#[derive(Debug)]
pub struct Spark;

macro_rules! supported {
    ($($switch:ident),* $(,)?) => {
        $(fn $switch(&self) -> bool { true })*
    };
}

impl Dialect for Spark {
    /// Some of the parser's rules go by a dialect's type, not by a switch.
    fn dialect(&self) -> std::any::TypeId {
        DatabricksDialect.dialect()
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        c == '`'
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_'
    }

    /// For `DIV`, and for `IS DISTINCT FROM`, whose right side would otherwise swallow a following AND.
    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        let is_distinct = parser.parse_keywords(&[Keyword::IS, Keyword::DISTINCT, Keyword::FROM]);
        if is_distinct || parser.parse_keywords(&[Keyword::IS, Keyword::NOT, Keyword::DISTINCT, Keyword::FROM]) {
            let node = if is_distinct { Expr::IsDistinctFrom } else { Expr::IsNotDistinctFrom };
            return Some(parser.parse_subexpr(precedence).map(|right| node(left.clone().into(), right.into())));
        } else if !parser.parse_keyword(Keyword::DIV) {
            return None;
        }
        let op = BinaryOperator::MyIntegerDivide;
        Some(parser.parse_subexpr(precedence).map(|right| Expr::BinaryOp {
            left: Box::new(left.clone()),
            op,
            right: Box::new(right),
        }))
    }

    supported!(
        require_interval_qualifier,
        supports_bang_not_operator,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_group_by_with_modifier,
        supports_lambda_functions,
        supports_long_type_as_bigint,
        supports_map_literal_with_angle_brackets,
        supports_nested_comments,
        supports_order_by_all,
        supports_select_wildcard_except,
        supports_string_literal_backslash_escape,
        supports_struct_literal,
        supports_table_versioning,
        supports_values_as_table_factor,
    );
}
