//! One line of what `doctor` says.

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Grade {
    Ok,
    Warning,
    Problem,
}

pub type Verdict = (Grade, String);
