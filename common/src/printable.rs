//! Users' text, made safe to show.

/// Spells out the characters that could steer a terminal, start a line, reorder text or break XML.
pub fn printable(text: &str) -> String {
    let is_active = |letter: char| {
        letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars()
        .map(|letter| if is_active(letter) { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}
