//! The instance types that softefa knows, and the profiles that users write.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use softefa_device_model::profile::Instance;
use softefa_os::spelling::unknown_word;

use super::toml_file;

macro_rules! known {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*] };
}

pub const KNOWN: [(&str, &str); 11] = known! {
    "c5n.18xlarge" "hpc7a.96xlarge" "p3dn.24xlarge" "p4d.24xlarge" "p4de.24xlarge" "p5.4xlarge" "p5.48xlarge"
    "p5e.48xlarge" "p5en.48xlarge" "p6-b200.48xlarge" "p6-b300.48xlarge"
};

/// `word` is a type, or a profile's path from `directory`.
pub fn find(word: &str, directory: &Path) -> Result<Instance> {
    let word = word.trim();
    if let Some((_, text)) = KNOWN.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
        return Ok(toml::from_str(text)?);
    }
    let path = directory.join(word);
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
