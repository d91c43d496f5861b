//! Directories that are made once, and are either whole or absent.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};

const VARIABLE: &str = "SOFTEFA_CACHE";

pub struct Cache(PathBuf);

impl Cache {
    pub fn locate() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let base = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let path = variable(VARIABLE).or(base.map(|base| base.join("softefa")));
        Ok(Self(std::path::absolute(
            path.with_context(|| format!("set {VARIABLE} to a directory for the guests' files"))?,
        )?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Calls `fill` with an empty directory, unless the entry exists. An entry that is made in a new
    /// way needs a new name.
    pub fn entry(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.0.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        let unusable =
            || format!("cannot write to {}; set {VARIABLE} to another directory", self.0.display());
        let _lock = fs::create_dir_all(&self.0).and_then(|()| lock(&self.0)).with_context(unusable)?;
        if !entry.exists() {
            let draft = self.0.join("draft");
            let _ = fs::remove_dir_all(&draft);
            fs::create_dir(&draft).with_context(unusable)?;
            if let Err(error) = fill(&draft) {
                let _ = fs::remove_dir_all(&draft);
                return Err(error);
            }
            fs::rename(&draft, &entry)?;
        }
        Ok(entry)
    }
}

/// Waits for any other run that is working in the directory.
pub fn lock(directory: &Path) -> io::Result<File> {
    let directory = File::open(directory)?;
    flock(&directory, FlockOperation::LockExclusive)?;
    Ok(directory)
}
