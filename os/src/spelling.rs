//! What to say about a word that is none of the known ones.

use az::SaturatingAs;

/// A known word is suggested only if its Jaro-Winkler similarity, in thousandths, is above this.
const MIN_SIMILARITY: u32 = 750;

/// Returns a message such as "unknown key `nodes`; did you mean `node`?".
pub fn unknown_word(kind: &str, word: &str, known: &[&str]) -> String {
    let similarity = |candidate: &&&str| {
        (strsim::jaro_winkler(&word.to_lowercase(), candidate) * 1000.0).saturating_as::<u32>()
    };
    let word: String = word.chars().take(80).collect();
    match known.iter().rev().max_by_key(similarity).filter(|best| similarity(best) > MIN_SIMILARITY) {
        Some(best) => format!("unknown {kind} `{word}`; did you mean `{best}`?"),
        None if known.is_empty() => format!("unknown {kind} `{word}`; there is none"),
        None => format!("unknown {kind} `{word}`; use one of {}", known.join(", ")),
    }
}
