//! Answers between tags.

/// The text inside the one `<tag>…</tag>`. Text with several is no answer, or giving every answer would pay.
pub fn tagged<'a>(text: &'a str, tag: &str) -> Option<&'a str> {
    let open = format!("<{tag}>");
    let (_, rest) = text.split_once(&open).filter(|(_, rest)| !rest.contains(&open))?;
    Some(rest.split_once(&format!("</{tag}>"))?.0.trim())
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
