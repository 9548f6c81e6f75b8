//! The one dialect that every query is read in: DataFusion's generic one, with PostgreSQL's operators.
//!
//! The generic dialect alone reads `a ->> 'b' = 'c'` as `a ->> ('b' = 'c')`, and `0.9 ^ 2` as an exclusive or.

use std::any::TypeId;

use datafusion::error::{DataFusionError, Result};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

#[derive(Debug)]
struct Rollbook;

/// These bind as in PostgreSQL, but the bitwise operators keep the order that the generic dialect gives them.
const POWER: u8 = 100;
const SHIFT: u8 = 72;
const JSON_AND_CONCATENATION: u8 = 70;

macro_rules! supported {
    ($($feature:ident)*) => {$(
        fn $feature(&self) -> bool {
            true
        }
    )*};
}

impl Dialect for Rollbook {
    fn dialect(&self) -> TypeId {
        GenericDialect.dialect()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        // `5 #3` would be 5, in a column named `#3`.
        c != '#' && GenericDialect.is_identifier_start(c) || !c.is_ascii() && !c.is_whitespace()
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c != '#' && GenericDialect.is_identifier_part(c) || !c.is_ascii() && !c.is_whitespace()
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            Precedence::Ampersand => SHIFT + 1,
            Precedence::Pipe => SHIFT - 1,
            // A subscript is read up to its colon.
            Precedence::Colon => JSON_AND_CONCATENATION - 1,
            other => PostgreSqlDialect {}.prec_value(other),
        }
    }

    fn get_next_precedence(&self, parser: &Parser<'_>) -> Option<Result<u8, ParserError>> {
        Some(Ok(match parser.peek_token_ref().token {
            Token::Caret => POWER,
            Token::ShiftLeft | Token::ShiftRight | Token::Sharp => SHIFT,
            Token::StringConcat => JSON_AND_CONCATENATION,
            Token::Colon => self.prec_unknown(),
            _ => return None,
        }))
    }

    fn parse_infix(&self, parser: &mut Parser<'_>, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        let op = match parser.peek_token_ref().token {
            Token::Caret => BinaryOperator::PGExp,
            Token::Sharp => BinaryOperator::PGBitwiseXor,
            _ => return None,
        };
        parser.advance_token();
        let right = parser.parse_subexpr(precedence);
        Some(right.map(|right| Expr::BinaryOp { left: Box::new(left.clone()), op, right: Box::new(right) }))
    }

    // All that either dialect has for queries, except hints, with which a comment could change a query.
    supported! {
        allow_extract_custom allow_extract_single_quotes support_map_literal_syntax supports_array_join_syntax
        supports_array_typedef_with_brackets supports_bitwise_shift_operators supports_comma_separated_trim
        supports_connect_by supports_cte_without_as supports_data_type_signed_suffix supports_dictionary_syntax
        supports_empty_projections supports_explain_with_utility_options supports_extract_comma_syntax
        supports_filter_during_aggregation supports_from_first_select supports_group_by_expr
        supports_group_by_with_modifier supports_interpolate supports_interval_options
        supports_left_associative_joins_without_parens supports_limit_by supports_limit_comma supports_match_against
        supports_match_recognize supports_named_fn_args_with_assignment_operator supports_nested_comments
        supports_notnull_operator supports_numeric_literal_underscores supports_parens_around_table_factor
        supports_partition_by_after_order_by supports_pipe_operator supports_prewhere supports_projection_trailing_commas
        supports_quote_delimited_string supports_select_format supports_select_item_multi_column_alias
        supports_select_wildcard_except supports_select_wildcard_exclude supports_select_wildcard_ilike
        supports_select_wildcard_rename supports_select_wildcard_replace supports_settings
        supports_string_escape_constant supports_struct_literal supports_try_convert supports_unicode_string_literal
        supports_values_as_table_factor supports_window_clause_named_window_reference
        supports_window_function_null_treatment_arg supports_with_fill
    }
}

/// Splits a query into tokens. Comments count as white space.
pub(crate) fn tokens(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokens = Tokenizer::new(&Rollbook, sql).tokenize_with_location().map_err(ParserError::from)?;
    // This asks whether JSON has a key. Parameters are written `$name`.
    for found in tokens.iter_mut().filter(|found| matches!(&found.token, Token::Placeholder(text) if text == "?")) {
        found.token = Token::Question;
    }
    Ok(tokens)
}

/// Gives a query's tokens as text, less all that cannot change its result: comments, spacing and the case of words.
pub(crate) fn words(sql: &str) -> Vec<String> {
    let Ok(tokens) = Tokenizer::new(&Rollbook, sql).with_unescape(false).tokenize() else {
        return vec![sql.to_owned()];
    };
    let words = tokens.into_iter().filter_map(|token| match token {
        Token::Whitespace(_) | Token::SemiColon => None,
        Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_ascii_lowercase()),
        other => Some(other.to_string()),
    });
    words.collect()
}

pub(crate) fn parse(sql: &str) -> Result<Statement> {
    let mut statements = DFParserBuilder::new(tokens(sql)?).with_dialect(&Rollbook).build()?.parse_statements()?;
    match statements.pop_front() {
        Some(only) if statements.is_empty() => Ok(only),
        first => Err(DataFusionError::Execution(format!(
            "it must be one query, and has {}",
            statements.len() + first.iter().len()
        ))),
    }
}
