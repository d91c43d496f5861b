//! The guest's first files. Its init is this very program, so that any root will do.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::channel;
use crate::channel::{Job, LIBRARIES, LOADER};
use crate::image::modules::Module;

pub const FILE: &str = "initramfs";

pub fn write(job: &Job, modules: &[Module]) -> Result<()> {
    let mut archive = Archive(BufWriter::new(File::create(FILE)?));
    let program = format!("/proc/{}/exe", std::process::id());
    archive.add(channel::INIT.as_ref(), &fs::read(&program)?)?;
    // The loader lists each library as `NAME => PATH (ADDRESS)`, and itself as `PATH (ADDRESS)`.
    let listing = Command::new(program).env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    for line in String::from_utf8(listing)?.lines().filter_map(|line| Some(line.trim().rsplit_once(" (")?.0))
    {
        let (name, path) = line.split_once(" => ").unwrap_or((line, line));
        if path.starts_with('/') {
            let bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
            archive.add(&Path::new(LIBRARIES).join(name), &bytes)?;
            if name == path {
                archive.add(&Path::new(LIBRARIES).join(LOADER), &bytes)?;
            }
        }
    }
    archive.add(channel::JOB.as_ref(), &postcard::to_stdvec(job)?)?;
    for module in modules {
        archive.add(&channel::module_path(&module.name), &module.bytes)?;
    }
    Ok(cpio::newc::trailer(archive.0)?.flush()?)
}

struct Archive(BufWriter<File>);

impl Archive {
    fn add(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let mut name = PathBuf::new();
        for part in path.strip_prefix("/")? {
            name.push(part);
            let (kind, bytes) = if name == path.strip_prefix("/")? {
                (libc::S_IFREG, bytes)
            } else {
                (libc::S_IFDIR, &[][..])
            };
            let mut entry = cpio::NewcBuilder::new(&name.to_string_lossy())
                .mode(kind | 0o755)
                .write(&mut self.0, bytes.len().try_into()?);
            entry.write_all(bytes)?;
            entry.finish()?;
        }
        Ok(())
    }
}
