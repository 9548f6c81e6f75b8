//! Binds `$name` to a parameter's value. The value becomes a literal in the parsed query, and never text of it.

use std::ops::ControlFlow;

use anyhow::Result;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, Expr, visit_expressions_mut};
use rollbook_core::{Record, did_you_mean};
use serde_json::Value;

use crate::errors::Mistake;

pub(crate) fn bind(statement: &mut Statement, params: &Record) -> Result<()> {
    let statement = match statement {
        Statement::Statement(statement) => statement,
        Statement::Explain(explain) => return bind(&mut explain.statement, params),
        _ => return Ok(()),
    };
    let visited = visit_expressions_mut(statement.as_mut(), |expression| {
        if let Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(placeholder), span }) = expression {
            let name = placeholder.trim_start_matches('$');
            let Some(value) = params.get(name) else {
                let hint = did_you_mean(name, params.keys().map(String::as_str));
                let cause = format!(
                    "the parameter `{name}` has no value; set it with --param, or under `params` in a pipeline{hint}"
                );
                return ControlFlow::Break(Mistake { cause, at: Some([span.start.line, span.start.column]) });
            };
            *expression = literal(value);
        }
        ControlFlow::Continue(())
    });
    visited.break_value().map_or(Ok(()), |mistake| Err(mistake.into()))
}

/// An object becomes JSON text.
fn literal(value: &Value) -> Expr {
    Expr::value(match value {
        Value::Null => ast::Value::Null,
        Value::Bool(value) => ast::Value::Boolean(*value),
        Value::Number(number) => ast::Value::Number(number.to_string(), false),
        Value::String(text) => ast::Value::SingleQuotedString(text.clone()),
        Value::Object(_) => ast::Value::SingleQuotedString(value.to_string()),
        Value::Array(items) => {
            return Expr::Array(ast::Array { elem: items.iter().map(literal).collect(), named: false });
        }
    })
}
