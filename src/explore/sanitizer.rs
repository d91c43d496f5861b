//! Finds the report of a sanitizer in a program's output.

use crate::report::crashes::FRAMES_SHOWN;
use crate::report::symbols::SourceLocation;

/// The frames of these say nothing of the program.
const RUNTIMES: [&str; 8] =
    ["libsanitizer", "compiler-rt", "libasan", "libtsan", "libsoftefa", "libibverbs", "libefa", "libc.so"];

/// Returns the first line of the first report, and its first stack.
pub fn report(output: &str) -> Option<(&str, Vec<SourceLocation>)> {
    let mut lines = output.lines();
    let headline = lines.find_map(|line| {
        let after = |marker| line.split_once(marker).map(|(_, rest): (_, &str)| rest);
        let names_sanitizer =
            |rest: &&str| rest.split_once(": ").is_some_and(|(tool, _)| tool.ends_with("Sanitizer"));
        after("ERROR: ")
            .or(after("WARNING: "))
            .filter(names_sanitizer)
            .or(line.contains(": runtime error: ").then_some(line))
    })?;
    let is_frame = |line: &&str| line.trim_start().starts_with('#');
    let stack = lines.take(4 + 4 * FRAMES_SHOWN).skip_while(|line| !is_frame(line)).take_while(is_frame);
    let own = stack.filter(|line| !RUNTIMES.iter().any(|it| line.contains(it)) && !line.contains(" _start "));
    Some((
        headline,
        own.filter_map(frame)
            .filter(|it| !it.function.as_ref().is_some_and(|it| it.starts_with("__libc_")))
            .take(FRAMES_SHOWN)
            .collect(),
    ))
}

/// Reads `#1 0x55 in main /src/a.c:12:3`, or ThreadSanitizer's `#1 main /src/a.c:12 (a+0x55)`.
fn frame(line: &str) -> Option<SourceLocation> {
    let mut words =
        line.split_whitespace().skip(1).skip_while(|word| word.starts_with("0x") || *word == "in");
    let function = words.next().filter(|word| !word.starts_with('('))?;
    let place = words.find_map(|word| {
        let mut parts = word.split(':');
        parts.next().zip(parts.next()?.parse().ok())
    });
    let (file, line) = place.map(|(file, line)| (file.into(), line)).unzip();
    Some(SourceLocation { function: Some(function.into()), file, line, ..SourceLocation::default() })
}

#[cfg(test)]
mod tests {
    use crate::report::symbols::chain;

    #[test]
    fn a_report_gives_its_headline_and_the_programs_own_frames() {
        let output = "fine\nWARNING: ThreadSanitizer: data race (pid=7)\n  Write of size 4:\n    #0 memset ../libsanitizer/x.inc:1 (libtsan.so.2+0x1)\n    \
            #1 fill /src/a.c:12 (a+0x55)\n\n  Previous write:\n    #0 other /src/a.c:9 (a+0x66)\n";
        let (headline, frames) = super::report(output).unwrap();
        assert_eq!((headline, &*chain(&frames)), ("ThreadSanitizer: data race (pid=7)", "fill (a.c:12)"));
        assert!(super::report("ERROR: no Sanitizer here: really").is_none());
    }
}
