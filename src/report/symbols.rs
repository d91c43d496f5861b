//! Finds the function, file and line of an address in a program or a library.

use std::collections::HashMap;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use addr2line::Loader;
use serde::{Deserialize, Serialize};
use softefa_fabric::telemetry::{CallSite, Frame, SourceFrame};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SourceLocation {
    pub module: String,
    pub address: u64,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// Describes a stack on one line, from the innermost frame.
pub fn chain(frames: &[SourceLocation]) -> String {
    frames.iter().map(ToString::to_string).collect::<Vec<_>>().join(" < ")
}

impl From<&SourceFrame> for SourceLocation {
    fn from(SourceFrame { function, file, line }: &SourceFrame) -> Self {
        Self {
            module: file.clone(),
            address: 0,
            function: Some(function.clone()),
            file: Some(file.clone()),
            line: Some(*line),
        }
    }
}

impl SourceLocation {
    /// Says whether this is code that Cython generated, or nameless code in a Python extension module.
    fn is_python_glue(&self) -> bool {
        match &self.function {
            Some(function) => function.starts_with("__pyx") || function.starts_with("__Pyx"),
            None => self.module.contains(".cpython-") || self.module.contains(".abi3."),
        }
    }
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let position = match self.file.as_ref().zip(self.line) {
            Some((file, line)) => format!("{}:{line}", name(file)),
            None => format!("{}+{:#x}", name(&self.module), self.address),
        };
        match &self.function {
            Some(function) => write!(f, "{function} ({position})"),
            None => f.write_str(&position),
        }
    }
}

#[derive(Default)]
pub struct Symbols(HashMap<(String, u64), Option<Loader>>);

impl Symbols {
    pub fn site(&mut self, site: &CallSite, wants_names: bool) -> Vec<SourceLocation> {
        let native = site.frames.iter().flat_map(|frame| self.locations(frame, wants_names));
        let native = native.filter(|it| site.source_frames.is_empty() || !it.is_python_glue());
        native.chain(site.source_frames.iter().map(Into::into)).collect()
    }

    /// Returns several locations where functions were inlined, the innermost first.
    fn locations(
        &mut self,
        Frame { module, inode, address }: &Frame,
        wants_names: bool,
    ) -> Vec<SourceLocation> {
        let bare = SourceLocation {
            module: module.clone(),
            address: *address,
            function: None,
            file: None,
            line: None,
        };
        let load = || {
            let file = Path::new(module).metadata().ok()?;
            (file.is_file() && file.ino() == *inode).then(|| Loader::new(module).ok())?
        };
        let loader =
            wants_names.then(|| self.0.entry((module.clone(), *inode)).or_insert_with(load).as_ref());
        let Some(loader) = loader.flatten() else { return vec![bare] };
        let (mut locations, mut has_debug_info) = (Vec::new(), false);
        if let Ok(mut frames) = loader.find_frames(*address) {
            while let Ok(Some(frame)) = frames.next() {
                has_debug_info = true;
                let function = frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
                let (file, line) = frame.location.map_or((None, None), |it| (it.file, it.line));
                // The wrappers in the libraries' headers are not the program's.
                if !file.is_some_and(|file| file.contains("/infiniband/") || file.contains("/rdma/fi_")) {
                    locations.push(SourceLocation {
                        function,
                        file: file.map(Into::into),
                        line,
                        ..bare.clone()
                    });
                }
            }
        }
        if !has_debug_info {
            // In a stripped file the nearest name is rarely the right one.
            let symbol =
                loader.find_symbol(*address).filter(|_| loader.get_section_range(b".symtab").is_some());
            let function = symbol.map(|name| addr2line::demangle_auto(name.into(), None).into_owned());
            if function.as_deref() != Some("_start") {
                locations.push(SourceLocation { function, ..bare });
            }
        }
        locations
    }
}
