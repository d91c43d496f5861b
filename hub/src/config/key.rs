//! The secret that all hosts of a fabric share.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const SHORTEST: usize = 32;
const LONGEST: usize = 4096;

#[derive(Clone)]
pub struct SharedKey(pub(crate) [u8; 32]);

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "a key has {SHORTEST} to {LONGEST} bytes; make one with `head -c 32 /dev/urandom | base64 > FILE`"
    )]
    Length,
}

impl From<[u8; 32]> for SharedKey {
    fn from(random: [u8; 32]) -> Self {
        Self(random)
    }
}

impl SharedKey {
    /// Reads a key, and ignores what an editor or a secret store may add around a text.
    pub fn read(path: &Path) -> Result<Self, KeyError> {
        let mut bytes = Vec::new();
        File::open(path)?.take(LONGEST as u64 + 1).read_to_end(&mut bytes)?;
        let text = str::from_utf8(&bytes).map(|text| text.trim_start_matches('\u{feff}').trim());
        let secret = text.map_or(&bytes[..], str::as_bytes);
        if secret.len() < SHORTEST || bytes.len() > LONGEST {
            return Err(KeyError::Length);
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, secret);
        Ok(Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes")))
    }
}
