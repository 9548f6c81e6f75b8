//! Lists and dictionaries that Python saved with `str`, as pandas and `default=str` do.

use std::str::Chars;

/// Spells a literal as JSON. What is no literal stays as it is, for the JSON parser to refuse.
pub(crate) fn as_json(literal: &str) -> Option<String> {
    let mut json = String::with_capacity(literal.len());
    let mut chars = literal.chars();
    loop {
        let words = [("None", "null"), ("True", "true"), ("False", "false"), ("nan", "null")];
        if let Some((rest, word)) =
            words.iter().find_map(|(python, word)| Some((chars.as_str().strip_prefix(python)?, word)))
        {
            json += word;
            chars = rest.chars();
            continue;
        }
        match chars.next() {
            Some(quote @ ('\'' | '"')) => json += &serde_json::to_string(&string(&mut chars, quote)?).ok()?,
            Some(other) => json.push(other),
            None => return Some(json),
        }
    }
}

fn string(chars: &mut Chars<'_>, quote: char) -> Option<String> {
    let code_point = |chars: &mut Chars<'_>, digits: usize| {
        let number = u32::from_str_radix(&String::from_iter(chars.take(digits)), 16).ok()?;
        Some(char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER))
    };
    let mut text = String::new();
    loop {
        text.push(match chars.next()? {
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'x' => code_point(chars, 2)?,
                'u' => code_point(chars, 4)?,
                'U' => code_point(chars, 8)?,
                other => other,
            },
            end if end == quote => return Some(text),
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn quotes_escapes_and_words_are_respelled_only_where_python_means_them() {
        let literal = r#"[{'a': "it's None", 'b': 'say "\xe9\'\n', 'c': [None, True, -1.5]}]"#;
        let read: serde_json::Value = super::as_json(literal).unwrap().parse().unwrap();
        assert_eq!(read, serde_json::json!([{"a": "it's None", "b": "say \"é'\n", "c": [null, true, -1.5]}]));
        assert_eq!(super::as_json("['open"), None);
    }
}
