//! Numbers as people and models write them, and the marks that set off a final answer in mathematics.

/// Deeper wrapping than this is no plain number.
const MAX_WRAPPERS: usize = 8;
/// Two numbers are the same by default if they differ by at most this, and by at most this share of the expected one.
const DEFAULT_TOLERANCE: f64 = 1e-9;
const DEFAULT_SHARE: f64 = 1e-6;

const WRAPPERS: [(&str, &str); 12] = [
    ("**", "**"),
    ("*", "*"),
    ("`", "`"),
    ("$$", "$$"),
    ("$", "$"),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    (r"\boxed{", "}"),
    (r"\text{", "}"),
    (r"\textbf{", "}"),
    (r"\mathbf{", "}"),
    ("{", "}"),
];

#[derive(Clone, Copy)]
enum Number {
    /// Kept exact, since a float cannot tell long ones apart.
    Whole(i128),
    Real(f64),
}

impl Number {
    fn value(self) -> f64 {
        match self {
            Self::Whole(value) => value as f64,
            Self::Real(value) => value,
        }
    }
}

/// Whether `answer` is one number, within `tolerance` of the expected one. `None` if `expected` is no number.
pub(crate) fn numeric_match(answer: Option<&str>, expected: &str, tolerance: Option<f64>) -> Option<bool> {
    let expected = read(expected)?;
    let size = expected.value().abs();
    let tolerance = tolerance.unwrap_or(DEFAULT_TOLERANCE.min(DEFAULT_SHARE * size));
    Some(match (answer.and_then(read), expected) {
        (None, _) => false,
        (Some(Number::Whole(given)), Number::Whole(wanted)) => given.abs_diff(wanted) as f64 <= tolerance,
        (Some(given), wanted) => (given.value() - wanted.value()).abs() <= tolerance + 4.0 * f64::EPSILON * size,
    })
}

/// `text` may be JSON, as an expected answer is.
fn read(text: &str) -> Option<Number> {
    let from_json = serde_json::from_str::<String>(text).ok().and_then(|text| read_plain(&text));
    from_json.or_else(|| read_plain(text.trim().trim_matches('"')))
}

fn read_plain(text: &str) -> Option<Number> {
    let spellings = [
        ("\u{2212}", "-"),
        ("{,}", ","),
        (r"\!", ""),
        (r"\$", "$"),
        (r"\%", "%"),
        (r"\dfrac", r"\frac"),
        (r"\tfrac", r"\frac"),
    ];
    let text = spellings.into_iter().fold(text.to_owned(), |text, (latex, plain)| text.replace(latex, plain));
    let text = without_units(unwrapped(&text));
    let (sign, rest) = text.strip_prefix('-').map_or((1.0, text.as_str()), |rest| (-1.0, rest));
    let fraction = if let Some(arguments) = rest.strip_prefix(r"\frac") {
        let (top, rest) = argument(arguments)?;
        let (bottom, _) = argument(rest).filter(|(_, rest)| rest.trim().is_empty())?;
        sign * decimal(top)?.value() / decimal(bottom)?.value()
    } else if let Some((top, bottom)) = text.split_once('/') {
        decimal(top)?.value() / decimal(bottom)?.value()
    } else if let Some((factor, power)) = text.split_once(r"\times").or(text.split_once(r"\cdot")) {
        let (exponent, _) = argument(power.trim().strip_prefix("10^")?).filter(|(_, rest)| rest.is_empty())?;
        format!("{}e{}", factor.trim(), exponent.trim()).parse().ok()?
    } else {
        return decimal(&text);
    };
    fraction.is_finite().then_some(Number::Real(fraction))
}

/// Without the Markdown and LaTeX around it, or a closing stop.
fn unwrapped(mut text: &str) -> &str {
    for _ in 0..MAX_WRAPPERS {
        text = text.trim().trim_end_matches('.');
        match WRAPPERS.iter().find_map(|(open, close)| text.strip_prefix(open)?.strip_suffix(close)) {
            Some(inner) => text = inner,
            None => break,
        }
    }
    text
}

/// Without a currency at either end, or a closing unit in words, percent or degrees.
fn without_units(text: &str) -> String {
    const CURRENCIES: [char; 3] = ['$', '€', '£'];
    let in_words =
        text.strip_suffix('}').and_then(|text| text.split_once(r"\text{")).filter(|(_, words)| is_unit(words));
    let text = in_words.map_or(text, |(number, _)| number.trim_end().trim_end_matches(r"\,").trim_end_matches('\\'));
    let units = ["%", "°", r"^\circ", r"^{\circ}"];
    let text = units.iter().find_map(|unit| text.strip_suffix(unit)).or(text.strip_suffix(CURRENCIES)).unwrap_or(text);
    let (sign, rest) = text.split_at(usize::from(text.starts_with(['-', '+'])));
    format!("{sign}{}", rest.strip_prefix(CURRENCIES).unwrap_or(rest).trim())
}

/// Whether the words after a number leave its value alone.
fn is_unit(words: &str) -> bool {
    const SCALING: [&str; 12] =
        ["and", "or", "to", "dozen", "hundred", "thousand", "million", "billion", "trillion", "k", "pi", "squared"];
    let first = words.split_whitespace().next().unwrap_or_default().to_lowercase();
    first.starts_with(char::is_alphabetic)
        && !SCALING.contains(&first.trim_end_matches(['.', 's']))
        && !words.contains('}')
}

/// One argument of a LaTeX command, which is in braces or else one digit, and what follows it.
fn argument(text: &str) -> Option<(&str, &str)> {
    match text.trim_start().strip_prefix('{') {
        Some(rest) => rest.split_once('}'),
        None => text.trim_start().split_at_checked(1),
    }
}

/// Commas must set off thousands. `0,375` and `4321,765` are decimals in much of the world, and so are not read.
fn decimal(text: &str) -> Option<Number> {
    let text = text.trim();
    let (whole, rest) = text.split_at(text.find(['.', 'e', 'E']).unwrap_or(text.len()));
    let mut groups = whole.trim_start_matches(['-', '+']).split(',');
    let first = groups.next()?;
    let has_thousands =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|group| group.len() == 3);
    if whole.contains(',') && !has_thousands {
        return None;
    }
    let plain = whole.replace(',', "") + rest;
    let real = || plain.parse().ok().filter(|value: &f64| value.is_finite()).map(Number::Real);
    plain.parse().ok().map(Number::Whole).or_else(real)
}

/// What the last `\boxed{…}` holds, if it is closed.
pub(crate) fn boxed(text: &str) -> Option<&str> {
    let (_, rest) = text.rsplit_once(r"\boxed")?;
    let inner = rest.trim_start().strip_prefix('{')?;
    let mut depth = 0_usize;
    let mut characters = inner.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '{' => depth += 1,
            '}' if depth == 0 => return Some(inner[..at].trim()),
            '}' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// The line that follows the last `####`. Of a number followed by its unit, it is the number.
pub(crate) fn after_hashes(text: &str) -> Option<&str> {
    let line = text.rsplit_once("####")?.1.trim_start().lines().next()?.trim();
    let unit = line.split_once(' ').filter(|(_, words)| is_unit(words));
    Some(unit.map(|(number, _)| number).filter(|number| read_plain(number).is_some()).unwrap_or(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_match_as_people_write_them() {
        for answer in ["1234.5", " $1,234.50 ", "2469/2", "1.2345e3", "\"1234.5\"", "1234.5.", "1234.5 €", "+1234.5"]
        {
            assert_eq!(numeric_match(Some(answer), "\"1234.5\"", None), Some(true), "{answer}");
        }
        for answer in ["12,34.5", "1234.5 or 7", "1234.6", "", "NaN", "inf", "1/0", "-1234.5", "1234.,500", "12$34.5"] {
            assert_eq!(numeric_match(Some(answer), "1234.5", None), Some(false), "{answer}");
        }
        assert_eq!(numeric_match(Some("\u{2212}$3.14"), "-3.15", Some(0.01)), Some(true));
        assert_eq!([numeric_match(None, "1", None), numeric_match(Some("1"), "one", None)], [Some(false), None]);
    }

    #[test]
    fn numbers_that_only_look_close_do_not_match() {
        for (answer, expected) in [
            ("0", "4e-12"),
            ("4e-12", "0"),
            ("-2.5e-15", "2.5e-15"),
            ("1/10000000000000", "1/20000000000000"),
            ("0,375", "375"),
            ("4321,765", "4321765"),
            ("2$7", "27"),
            (r"2\text{ million}", "2"),
            (after_hashes("#### 2 million").unwrap(), "2"),
            ("9007199254740993", "9007199254740992"),
            (r"\boxed{1} or \boxed{2}", "2"),
            (r"2\frac{1}{2}", "0.5"),
            (r"\frac{1}{2}x", "0.5"),
        ] {
            assert_eq!(numeric_match(Some(answer), expected, None), Some(false), "{answer}");
        }
        assert_eq!(numeric_match(Some("0"), "4e-12", Some(1e-9)), Some(true));
    }

    #[test]
    fn latex_and_markdown_are_read_on_both_sides() {
        for (written, plain) in [
            (r"\boxed{64}", "64"),
            (r"\frac{3}{4}", "0.75"),
            (r"$-\dfrac34$", "-0.75"),
            (r"\(\boxed{\frac{-1}{3}}\).", "-0.33333333333"),
            (r"\$9{,}500", "9500"),
            (r"10,\!000", "1e4"),
            ("**64**", "64"),
            (r"\boxed{18 \text{ dollars}}", "18"),
            (r"45^\circ", "45"),
            (r"12.5\%", "12.5"),
            (r"4 \times 10^{-12}", "4e-12"),
        ] {
            assert_eq!(numeric_match(Some(written), plain, None), Some(true), "{written}");
            let stored = serde_json::to_string(written).unwrap();
            assert_eq!(numeric_match(Some(plain), &stored, None), Some(true), "{stored}");
        }
    }

    #[test]
    fn the_last_marked_answer_is_taken() {
        assert_eq!(boxed(r"\boxed{1}, no: $\boxed{ \frac{1}{\{2} }$."), Some(r"\frac{1}{\{2}"));
        assert_eq!([boxed(r"\boxed{1} \boxed{2"), boxed("2"), after_hashes("2"), after_hashes("#### ")], [None; 4]);
        for (text, answer) in
            [("#### Step 1\n####\n1,200\nDone", "1,200"), ("#### $18 a day", "$18"), ("#### 1 000", "1 000")]
        {
            assert_eq!(after_hashes(text), Some(answer));
        }
    }
}
