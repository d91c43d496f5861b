//! A file that a run writes at its end.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use softefa_os::file_id::FileId;

/// The file is opened before the run, so that a bad path costs no run. What it held stays until there is
/// something new.
pub struct OutputFile {
    path: PathBuf,
    file: File,
    is_new: bool,
}

impl OutputFile {
    pub fn prepare(path: &Path, option: &str) -> Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = OpenOptions::new().append(true).create(true).open(path);
        let file = file.map_err(|error| {
            anyhow!("cannot write {}: {error}; give {option} a file that you can write", path.display())
        })?;
        Ok(Self { path: path.into(), file, is_new })
    }

    pub fn prepare_if_given(path: &Option<PathBuf>, option: &str) -> Result<Option<Self>> {
        path.as_deref().map(|path| Self::prepare(path, option)).transpose()
    }

    pub fn write(mut self, contents: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        self.is_new = false;
        let write = || {
            self.discard_earlier_contents()?;
            let mut writer = BufWriter::new(&self.file);
            contents(&mut writer)?;
            anyhow::Ok(writer.flush()?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// A file that is our stdout or stderr holds the command's output, which must stay.
    fn discard_earlier_contents(&self) -> io::Result<()> {
        let file = FileId::of(&self.file);
        let is_output = file == FileId::of(io::stdout()) || file == FileId::of(io::stderr());
        if self.file.metadata()?.is_file() && !is_output { self.file.set_len(0) } else { Ok(()) }
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_new {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
