//! How deep a query's tree can be. The engine recurses over it, so a deep one needs a larger stack than threads have.

use anyhow::Result;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;
use tokio::runtime::{Builder, Handle};

use crate::dialect::tokens;
use crate::errors::Mistake;

/// The most operators in a row, such as the `or`s of one condition.
const MAX_OPERATORS: usize = 5_000;
/// The most unions, joins and named subqueries.
const MAX_RELATIONS: usize = 1_000;
/// A query with more of either than this gets the large stack.
const SHALLOW: usize = 64;
const STACK_BYTES: usize = 256 << 20;

/// The operators so far within one pair of brackets.
#[derive(Default)]
struct Chain {
    /// These count since the last comma, `when` or `then`.
    logical: usize,
    /// These count since the last `and` or `or` too.
    other: usize,
    /// The depth of the deepest operand.
    operand: usize,
    /// The depth of the deepest expression that has ended.
    ended: usize,
}

impl Chain {
    fn depth(&self) -> usize {
        self.ended.max(self.logical + self.other + self.operand)
    }
}

/// Says whether a query is deep, and refuses one that is too deep. It reads only tokens, since parsing recurses too.
pub(crate) fn is_deep(sql: &str) -> Result<bool> {
    let mut outer = Vec::new();
    let mut chain = Chain::default();
    let mut relations = 0;
    let mut is_deep = false;
    let mut previous = Keyword::NoKeyword;
    for found in tokens(sql)?.into_iter().filter(|found| !matches!(found.token, Token::Whitespace(_))) {
        let keyword = if let Token::Word(word) = &found.token { word.keyword } else { Keyword::NoKeyword };
        match (&found.token, keyword) {
            (Token::LParen | Token::LBracket | Token::LBrace, _) => {
                relations += usize::from(previous == Keyword::AS);
                chain.other += usize::from(found.token == Token::LBracket);
                outer.push(std::mem::take(&mut chain));
            }
            (Token::RParen | Token::RBracket | Token::RBrace, _) => {
                let inner = std::mem::replace(&mut chain, outer.pop().unwrap_or_default());
                chain.operand = chain.operand.max(inner.depth());
            }
            (Token::Comma, _) | (_, Keyword::WHEN | Keyword::THEN) => {
                chain = Chain { ended: chain.depth(), ..Chain::default() }
            }
            (_, Keyword::AND | Keyword::OR) => {
                chain =
                    Chain { logical: chain.logical + 1, other: 0, operand: chain.operand.max(chain.other), ..chain };
            }
            (_, Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::MINUS | Keyword::JOIN) => {
                relations += 1
            }
            (Token::VerticalBarRightAngleBracket, _) => relations += 1,
            (
                _,
                Keyword::IS
                | Keyword::IN
                | Keyword::LIKE
                | Keyword::ILIKE
                | Keyword::XOR
                | Keyword::DIV
                | Keyword::AT
                | Keyword::NOTNULL
                | Keyword::NOT
                | Keyword::SIMILAR,
            ) => chain.other += 1,
            (
                Token::Word(_)
                | Token::Number(..)
                | Token::SingleQuotedString(_)
                | Token::Placeholder(_)
                | Token::Period,
                _,
            ) => {}
            _ => chain.other += 1,
        }
        previous = keyword;
        is_deep |= chain.depth().max(relations) > SHALLOW;
        let excess = if chain.depth() > MAX_OPERATORS {
            format!("{MAX_OPERATORS} operators in a row; match many values with `in`, a regular expression or a join")
        } else if relations > MAX_RELATIONS {
            format!("{MAX_RELATIONS} unions, joins and named subqueries; list many rows with `values`")
        } else {
            continue;
        };
        let at = Some([found.span.start.line, found.span.start.column]);
        return Err(Mistake { cause: format!("a query can have at most {excess}"), at }.into());
    }
    Ok(is_deep)
}

/// Does `work` with a runtime of its own, in which every thread has a large stack.
pub(crate) fn on_large_stack<T: Send>(work: impl FnOnce(&Handle) -> Result<T> + Send) -> Result<T> {
    let mut builder = Builder::new_multi_thread();
    let runtime =
        builder.worker_threads(1).max_blocking_threads(1).thread_stack_size(STACK_BYTES).enable_all().build()?;
    let outcome = std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || work(runtime.handle()))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    runtime.shutdown_background();
    outcome
}
