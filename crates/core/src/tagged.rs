//! Answers between tags.

/// The text inside the one `<tag>…</tag>`. Text with several is no answer, or giving every answer would pay.
pub fn tagged<'a>(text: &'a str, tag: &str) -> Option<&'a str> {
    // The text before and after the first tag that starts with `mark`.
    let around = |text: &'a str, mark: &str| {
        let after = |at: usize| text[at..].strip_prefix(mark)?.strip_prefix(tag)?.strip_prefix('>');
        text.match_indices('<').find_map(|(at, _)| Some((&text[..at], after(at)?)))
    };
    let (_, rest) = around(text, "<").filter(|(_, rest)| around(rest, "<").is_none())?;
    Some(around(rest, "</")?.0.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_closed_tag_is_an_answer() {
        assert_eq!(tagged("So: <a> 1\n</a>.", "a"), Some("1"));
        for text in ["1", "<a>1", "<b>1</b>", "<A>1</A>", "<a>1</a><a>2</a>"] {
            assert_eq!(tagged(text, "a"), None, "{text}");
        }
    }
}
