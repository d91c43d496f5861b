//! The file of bugs that are known, and so fail nothing.

use std::path::Path;

use anyhow::Result;

use super::symptom::SymptomKind;
use crate::options::toml_file::{self, ParseError};

#[derive(Default)]
pub struct KnownBugs(pub Vec<String>);

impl KnownBugs {
    pub fn load(path: &Path) -> Result<Self> {
        toml_file::load(path, Self::parse)
    }

    fn parse(text: &str) -> Result<Self, ParseError> {
        let (mut names, mut offset) = (Vec::new(), 0);
        for line in text.split_inclusive(['\n', '\r']) {
            let name = line.split_whitespace().collect::<Vec<_>>().join(" ");
            if name.split([' ', ':']).next().is_some_and(|word| word.parse::<SymptomKind>().is_ok()) {
                names.push(name);
            } else if !name.is_empty() && !name.starts_with('#') {
                let message = "give a bug's name as explore prints it, such as `crash in close_all < main`";
                return Err(ParseError { offset, message: message.into() });
            }
            offset += line.len();
        }
        Ok(Self(names))
    }
}
