//! The grammar of Spark's queries, as switches of `sqlparser`.

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Interval, Value,
};
use datafusion::sql::sqlparser::dialect::{DatabricksDialect, Dialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

#[derive(Debug)]
pub struct Spark;

macro_rules! supported {
    ($($switch:ident),* $(,)?) => {
        $(fn $switch(&self) -> bool { true })*
    };
}

const UNITS: [&str; 9] = ["year", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond"];

/// The bare word that is so many tokens ahead.
fn word(parser: &Parser, ahead: usize) -> Option<String> {
    match &parser.peek_nth_token_ref(ahead).token {
        Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_lowercase()),
        _ => None,
    }
}

fn unit(parser: &Parser, ahead: usize) -> Option<&'static str> {
    let word = word(parser, ahead)?;
    UNITS.into_iter().find(|unit| word.strip_suffix('s').unwrap_or(&word) == *unit)
}

/// `'1 02:03' DAY TO MINUTE`, as `1 day 02 hour 03 minute`.
fn spread(value: &str, first: &str, last: &str) -> Option<String> {
    let units = ["year", "month", "day", "hour", "minute", "second"];
    let place = |wanted| units.iter().position(|unit| *unit == wanted);
    let units = units.get(place(first)?..=place(last)?)?;
    let sign = if value.starts_with('-') { "-" } else { "" };
    let parts: Vec<&str> = value.trim_start_matches(['-', '+']).split(['-', ' ', ':']).collect();
    (parts.len() == units.len())
        .then(|| parts.iter().zip(units).map(|(part, unit)| format!("{sign}{part} {unit} ")).collect())
}

/// An interval of literals, as the one string that DataFusion reads.
fn interval(parser: &mut Parser) -> Option<Expr> {
    let (mut text, mut ahead) = (String::new(), 1);
    loop {
        let is_negative = parser.peek_nth_token_ref(ahead).token == Token::Minus;
        let at = ahead + usize::from(is_negative);
        let (Token::Number(value, _) | Token::SingleQuotedString(value)) = &parser.peek_nth_token_ref(at).token else {
            break;
        };
        let value = if is_negative { format!("-{value}").replace("--", "") } else { value.clone() };
        match unit(parser, at + 1) {
            Some(first) if word(parser, at + 2).as_deref() == Some("to") => {
                (text, ahead) = (text + &spread(&value, first, unit(parser, at + 3)?)?, at + 4);
            }
            Some(unit) => (text, ahead) = (format!("{text}{value} {unit} "), at + 2),
            None if ahead == 1 && !is_negative && value.contains(' ') => {
                (text, ahead) = (value.to_lowercase().replace("interval", ""), 2);
                break;
            }
            None => break,
        }
    }
    (ahead > 1).then(|| {
        (0..ahead).for_each(|_| parser.advance_token());
        Expr::Interval(Interval {
            value: Expr::value(Value::SingleQuotedString(text.trim().into())).into(),
            leading_field: None,
            leading_precision: None,
            last_field: None,
            fractional_seconds_precision: None,
        })
    })
}

/// Whether the brackets after the next word have a comma of their own.
fn has_several_arguments(parser: &Parser) -> bool {
    let mut depth = 0;
    for ahead in 1.. {
        match parser.peek_nth_token_ref(ahead).token {
            Token::LParen => depth += 1,
            Token::RParen if depth > 1 => depth -= 1,
            Token::Comma if depth == 1 => return true,
            Token::RParen | Token::EOF => break,
            _ => {}
        }
    }
    false
}

/// Whether what follows the next word shows that word to be a column's name.
fn ends_operand(parser: &Parser) -> bool {
    use Token::*;
    match &parser.peek_nth_token_ref(1).token {
        Word(next) => matches!(next.keyword, Keyword::AS | Keyword::FROM | Keyword::IS | Keyword::IN | Keyword::DESC),
        next => matches!(next, Comma | RParen | EOF | Eq | Neq | Gt | GtEq | LtEq | Mul | Div),
    }
}

/// A call that `sqlparser` would read by other rules. The unit in `timestampadd(DAY, …)` becomes a string.
fn call(parser: &mut Parser, name: &str) -> Option<Result<Expr, ParserError>> {
    let is = |ahead: usize, token: Token| parser.peek_nth_token_ref(ahead).token == token;
    let has_unit = matches!(
        name,
        "timestampadd" | "dateadd" | "date_add" | "timestampdiff" | "timediff" | "datediff" | "date_diff"
    );
    let is_plain = match name {
        "floor" | "ceil" => true,
        "trim" | "overlay" => has_several_arguments(parser),
        "struct" => is(2, Token::Mul) || (is(3, Token::Period) && is(4, Token::Mul)),
        _ => has_unit,
    };
    let unit = word(parser, 2).filter(|_| has_unit && is(3, Token::Comma));
    is_plain.then(|| {
        let span = parser.next_token().span;
        let mut call = parser.parse_function(vec![Ident::with_span(span, name)].into())?;
        if let (Some(unit), Expr::Function(function)) = (unit, &mut call)
            && let FunctionArguments::List(list) = &mut function.args
            && list.args.len() == 3
        {
            list.args[0] = FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::value(Value::SingleQuotedString(unit))));
        }
        Ok(call)
    })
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

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        match word(parser, 0)?.as_str() {
            "interval" | "exists" | "struct" | "trim" if ends_operand(parser) => {
                Some(parser.parse_identifier().map(Expr::Identifier))
            }
            "interval" => interval(parser).map(Ok),
            "timestamp_ltz" if matches!(parser.peek_nth_token_ref(1).token, Token::SingleQuotedString(_)) => {
                parser.advance_token();
                Some(
                    parser
                        .parse_value()
                        .map(|text| super::cast_to(Expr::Value(text), &dredge_common::schema::Type::Timestamp)),
                )
            }
            name if parser.peek_nth_token_ref(1).token == Token::LParen => call(parser, name),
            _ => None,
        }
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        let sum = self.prec_value(Precedence::PlusMinus);
        match parser.peek_token_ref().token {
            Token::StringConcat => Some(Ok(sum)),
            Token::ShiftLeft | Token::ShiftRight => Some(Ok(sum - 1)),
            Token::Colon if matches!(parser.peek_nth_token_ref(1).token, Token::Word(_) | Token::LBracket) => {
                Some(Ok(self.prec_value(Precedence::DoubleColon)))
            }
            _ => None,
        }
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
        allow_extract_custom,
        require_interval_qualifier,
        supports_bang_not_operator,
        supports_bitwise_shift_operators,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_group_by_with_modifier,
        supports_lambda_functions,
        supports_long_type_as_bigint,
        supports_map_literal_with_angle_brackets,
        supports_nested_comments,
        supports_order_by_all,
        supports_select_item_multi_column_alias,
        supports_select_wildcard_except,
        supports_string_literal_backslash_escape,
        supports_struct_literal,
        supports_table_versioning,
        supports_values_as_table_factor,
    );
}
