//! The instance types that softefa knows, and the profiles that users write.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use softefa_device_model::profile::Instance;
use softefa_os::spelling::unknown_word;

use super::toml_file;

macro_rules! known {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*] };
}

pub const KNOWN: [(&str, &str); 22] = known! {
    "c5n.18xlarge" "c7gn.16xlarge" "c8gn.48xlarge" "g5.48xlarge" "g6e.48xlarge" "g7e.48xlarge" "hpc6a.48xlarge"
    "hpc7a.96xlarge" "hpc7g.16xlarge" "hpc8a.96xlarge" "p3dn.24xlarge" "p4d.24xlarge" "p4de.24xlarge"
    "p5.4xlarge"
    "p5.48xlarge" "p5e.48xlarge" "p5en.48xlarge" "p6-b200.48xlarge" "p6-b300.48xlarge" "p6e-gb200.36xlarge"
    "trn1.32xlarge" "trn2.48xlarge"
};

/// Returns EC2's name for SageMaker's `ml.p5.48xlarge`, and for `p5-48xlarge`, `p5_48xlarge` and `p5.48xl`.
fn usual_spelling(word: &str) -> String {
    let word = word.to_ascii_lowercase();
    let word = word.strip_prefix("ml.").unwrap_or(&word);
    let (family, size) = word.rsplit_once(['.', '-', '_']).unwrap_or((word, ""));
    format!("{}.{size}{}", family.replace('_', "-"), if size.ends_with("xl") { "arge" } else { "" })
}

pub fn built_in(name: &str) -> Option<Instance> {
    let (_, text) = KNOWN.iter().find(|(known, _)| *known == name)?;
    Some(toml::from_str(text).expect("a test reads every built-in type"))
}

/// `word` is a type, or a profile's path from `directory`.
pub fn find(word: &str, directory: &Path) -> Result<Instance> {
    let word = word.trim();
    let path = directory.join(word);
    // A file may have a name that only resembles that of a type.
    let wanted = if path.is_file() { word.to_ascii_lowercase() } else { usual_spelling(word) };
    if let Some(instance) = built_in(&wanted) {
        return Ok(instance);
    }
    if !word.contains('/') && !word.ends_with(".toml") && !path.is_file() {
        bail!(unknown_word("instance type", word, &KNOWN.map(|(name, _)| name)));
    }
    let parse = |text: &str| match text.trim() {
        "" => Err(toml_file::ParseError { offset: 0, message: "the profile is empty".into() }),
        _ => toml_file::parse::<Instance>(text),
    };
    let mut instance = toml_file::load(&path, parse)?.with_cards(None);
    instance.name = instance.name.or(Some("custom".into()));
    instance.check().map_err(|problem| anyhow!("{}: {problem}", path.display()))?;
    Ok(instance)
}

pub fn argument(word: &str) -> Result<Instance, String> {
    find(word, "".as_ref()).map_err(|error| format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_found_under_its_usual_spellings() {
        for word in ["ml.p6-b200.48xlarge", " P6-B200.48XLARGE", "p6-b200-48xlarge", "p6_b200_48xl"] {
            assert_eq!(argument(word).unwrap().name.unwrap(), "p6-b200.48xlarge", "{word}");
        }
        assert!(argument("ml.p5.49xlarge").unwrap_err().contains("unknown instance type `ml.p5.49xlarge`"));
    }
}
