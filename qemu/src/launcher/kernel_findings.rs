//! Makes findings of the kernel's reports, with the files and lines of their stacks.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use softefa_fabric::telemetry::{CallKind, CallSite, FindingDetail, SourceFrame};

use super::console::{AUDIT, Report};
use crate::image::modules::Module;
use crate::image::{Arch, Kernel, Root, output_of};

const FRAMES_SHOWN: usize = 3;
/// These functions start the stack of every leak.
const ALLOCATOR: [&str; 3] = ["kmemleak_", "kmem_cache_alloc", "__kmalloc"];
const LEAK: &str = "unreferenced object";

/// A frame as the kernel prints it: `efa_reg_mr+0x1a/0x2b0 [efa]`.
#[derive(PartialEq, Debug)]
struct Frame<'a> {
    function: &'a str,
    offset: u64,
    module: Option<&'a str>,
}

impl<'a> Frame<'a> {
    fn find(line: &'a str) -> Option<Self> {
        let mut words = line.split_whitespace().skip_while(|word| !word.contains("+0x"));
        let (function, rest) = words.next().filter(|_| !line.starts_with("? "))?.split_once("+0x")?;
        let offset = u64::from_str_radix(rest.split_once('/')?.0, 16).ok()?;
        // An oops has the instruction itself, and not the next. On x86-64 its segment comes first.
        let is_exact = function.contains(':') || line.starts_with("pc :") || line.ends_with("(P)");
        let (function, offset) = (function.rsplit(':').next()?, offset.saturating_sub((!is_exact).into()));
        let module =
            words.next().and_then(|word| word.strip_prefix('[')).map(|it| it.trim_end_matches([']', ',']));
        Some(Self { function, offset, module })
    }
}

pub struct Describer<'a> {
    pub kernel: &'a Kernel,
    pub arch: Arch,
    pub binutils: &'a Root,
    /// These are the modules under test.
    pub modules: &'a [Module],
}

impl Describer<'_> {
    pub fn describe(&self, report: &Report) -> FindingDetail {
        let stacks = stacks_of(report);
        let is_tested = |frame: &&Frame| self.modules.iter().any(|it| Some(&*it.name) == frame.module);
        let has_tested = stacks.iter().flat_map(|(_, frames)| frames).any(|it| is_tested(&it));
        let sites = stacks.iter().filter_map(|(call_kind, frames)| {
            let mut frames: Vec<_> = frames.iter().filter(|it| !has_tested || is_tested(it)).collect();
            frames.retain(|it| !ALLOCATOR.iter().any(|name| it.function.starts_with(name)));
            frames.dedup_by_key(|it| it.function);
            let source_frames: Vec<_> =
                frames.into_iter().flat_map(|it| self.locate(it)).take(FRAMES_SHOWN).collect();
            (!source_frames.is_empty()).then_some(CallSite {
                call_kind: *call_kind,
                frames: Vec::new(),
                source_frames,
            })
        });
        FindingDetail {
            message: message_of(report),
            sites: sites.take(4).collect(),
            ..FindingDetail::default()
        }
    }

    fn tool(&self, name: &str) -> Command {
        self.binutils.command(&format!("usr/bin/{}-{name}", self.arch.triplet()))
    }

    /// Returns several frames where functions were inlined, the innermost first.
    fn locate(&self, frame: &Frame) -> Vec<SourceFrame> {
        let file = match self.modules.iter().find(|it| Some(&*it.name) == frame.module) {
            Some(module) => self.linked(module).ok(),
            None => Some(self.kernel.symbols.clone()).filter(|_| frame.module.is_none()),
        };
        let listing = file.and_then(|file| {
            let mut addr2line = self.tool("addr2line");
            addr2line.arg("-fie").arg(file).arg("--").arg(format!("{}+{:#x}", frame.function, frame.offset));
            String::from_utf8(output_of(&mut addr2line).ok()?).ok()
        });
        let lines: Vec<_> = listing.iter().flat_map(|it| it.lines()).collect();
        let source = |[function, place]: &[&str; 2]| {
            let (file, line) = place.split(" (").next()?.rsplit_once(':')?;
            // The sources of a CMake project are links.
            let file = Path::new(file).canonicalize().map_or(file.into(), |it| it.display().to_string());
            let is_wrapper = frame.module.is_some() && is_kernel_header(&file);
            Some(SourceFrame {
                function: (*function).into(),
                file,
                line: line.parse().ok().filter(|&it| it > 0 && !is_wrapper)?,
            })
        };
        lines.as_chunks().0.iter().filter_map(source).collect()
    }

    /// All sections of a module start at zero, so an offset says nothing until the module has been linked.
    fn linked(&self, module: &Module) -> io::Result<PathBuf> {
        let (object, linked) = (module.write_here()?, PathBuf::from(format!("{}.elf", module.name)));
        if !fs::exists(&linked)? {
            let mut ld = self.tool("ld");
            ld.args(["--unresolved-symbols=ignore-all", "--noinhibit-exec", "-o"])
                .args([&linked, &object])
                .output()?;
        }
        Ok(linked)
    }
}

/// The kernel's headers lie in folders within `include`. A driver's own `include` has its files at the top.
pub fn is_kernel_header(file: &str) -> bool {
    file.ends_with(".h") && file.rsplit_once("/include/").is_some_and(|(_, rest)| rest.contains('/'))
}

fn message_of(Report { cause, lines }: &Report) -> String {
    let headline = lines[0].trim_end_matches([':', '!']);
    if let Some(message) = headline.strip_prefix(AUDIT) {
        return message.into();
    }
    let headline = cause.as_ref().map_or(headline.into(), |cause| format!("{cause}; {headline}"));
    format!("the kernel reported {}{headline}", if headline.starts_with(LEAK) { "a leak: " } else { "" })
}

/// A report may have more than one stack, such as where an object was used, allocated and freed.
fn stacks_of(report: &Report) -> Vec<(CallKind, Vec<Frame<'_>>)> {
    let first = if report.lines[0].starts_with(LEAK) { CallKind::Allocated } else { CallKind::Called };
    let mut stacks = vec![(first, Vec::new())];
    for line in &report.lines {
        let starts = [
            ("Allocated ", CallKind::Allocated),
            ("Freed ", CallKind::Freed),
            ("Mapped at", CallKind::Allocated),
            ("-> #", CallKind::Called),
            ("Call Trace", CallKind::Called),
            ("Call trace", CallKind::Called),
        ];
        match starts.iter().find(|(start, _)| line.trim_start_matches("DMA-API: ").starts_with(start)) {
            Some(("Call Trace" | "Call trace", _)) if stacks.len() == 1 => {}
            Some(&(_, call_kind)) => stacks.push((call_kind, Vec::new())),
            None => {}
        }
        stacks.last_mut().expect("there is one").1.extend(Frame::find(line));
    }
    stacks
}

#[cfg(test)]
mod tests {
    use super::Frame;

    #[test]
    fn a_frame_points_into_its_call_or_at_its_fault() {
        let frame = |offset, module| Some(Frame { function: "f.cold", offset, module });
        assert_eq!(Frame::find("f.cold+0x1a/0x2b0 [efa]"), frame(0x19, Some("efa")));
        assert_eq!(Frame::find("RIP: 0010:f.cold+0x1a/0x2b0"), frame(0x1a, None));
        assert_eq!(Frame::find("pc : f.cold+0x1c/0x2b0 [efa]"), frame(0x1c, Some("efa")));
        assert_eq!(Frame::find("? f.cold+0x1a/0x2b0 [efa]"), None);
    }
}
