//! SQLite statements without what cannot change their meaning, for an environment's fingerprint.

use serde_json::Value;

/// Replaces statements with their tokens, which leaves out comments and spacing. Anything but text stays as it is.
pub(crate) fn keep_code(statements: &mut Value) {
    if let Some(sql) = statements.as_str() {
        *statements = tokens(sql).into();
    }
}

fn tokens(mut sql: &str) -> Vec<String> {
    const SPANS: [(&str, &str); 6] = [("--", "\n"), ("/*", "*/"), ("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]")];
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    while let Some(first) = sql.chars().next() {
        let span = SPANS.into_iter().find(|(open, _)| sql.starts_with(open));
        let length = match span {
            Some((open, close)) => sql[open.len()..].find(close).map(|inside| open.len() + inside + close.len()),
            None if is_in_word(first) => sql.find(|c| !is_in_word(c)),
            None => Some(first.len_utf8()),
        };
        let (token, rest) = sql.split_at(length.unwrap_or(sql.len()));
        let is_comment = span.is_some_and(|(open, _)| open.len() == 2);
        tokens.extend((!is_comment && !first.is_whitespace()).then(|| token.to_owned()));
        sql = rest;
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_spacing_count_only_within_quotes() {
        assert_eq!(
            tokens("select a,'x -- y' -- it's\n from /* t */ [a b]"),
            tokens("select  a , 'x -- y'\r\nfrom [a b] -- end")
        );
        assert_ne!(tokens("select 'x -- y'"), tokens("select 'x -- z'"));
        assert_ne!(tokens("select a b"), tokens("select ab"));
    }
}
