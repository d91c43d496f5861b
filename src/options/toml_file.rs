//! Reads a TOML file that a user has typed, and says on which line it is wrong.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use softefa_os::spelling::unknown_word;
use toml::Spanned;

const MAX_BYTES: u64 = 1 << 20;

pub struct ParseError {
    /// The mistake begins at this byte of the file.
    pub offset: usize,
    pub message: String,
}

impl ParseError {
    pub fn at<T>(value: &Spanned<T>, message: String) -> Self {
        Self { offset: value.span().start, message }
    }
}

pub fn load<T>(path: &Path, interpret: impl FnOnce(&str) -> Result<T, ParseError>) -> Result<T> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length as u64 <= MAX_BYTES, "{} is larger than the limit of 1 MiB", path.display());
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    interpret(&text).map_err(|ParseError { offset, message }| {
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        anyhow!("{}, line {line}: {message}", path.display())
    })
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, ParseError> {
    toml::from_str(text).map_err(|error| ParseError {
        offset: error.span().map_or(0, |span| span.start),
        message: explain(error.message()),
    })
}

/// serde names the unknown key and then the known ones, each in backquotes.
fn explain(message: &str) -> String {
    match message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected ")) {
        Some((key, known)) => {
            unknown_word("key", key, &known.split('`').skip(1).step_by(2).collect::<Vec<_>>())
        }
        None if message.ends_with("expected a sequence") => {
            format!("{message}; a repeated table has two brackets, as in [[node]]")
        }
        None => message.into(),
    }
}
