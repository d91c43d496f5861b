//! Runs `softefa fault` and `softefa status` for a program in the guest.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use softefa_fabric::environment;

use crate::channel::{CHUNK, Reply, Stream};

const FAILED: u8 = 125;

/// A guest may use no other subcommand, and no other fabric than its own.
pub fn answer(arguments: &[String], fabric: &OsStr) -> Vec<Reply> {
    let is_allowed = arguments.first().is_some_and(|it| it == "fault" || it == "status")
        && !arguments.iter().any(|it| it.starts_with("--fabric"));
    let mut softefa = Command::new("/proc/self/exe");
    softefa.args(arguments).env(environment::FABRIC, fabric).stdin(Stdio::null());
    let Some(output) = is_allowed.then(|| softefa.output().ok()).flatten() else {
        return vec![Reply::Exited(FAILED)];
    };
    let chunks = |stream, bytes: &[u8]| {
        bytes.chunks(CHUNK).map(|it| Reply::Output(stream, it.into())).collect::<Vec<_>>()
    };
    let status = output.status.code().and_then(|it| it.try_into().ok()).unwrap_or(FAILED);
    let replies =
        chunks(Stream::Stdout, &output.stdout).into_iter().chain(chunks(Stream::Stderr, &output.stderr));
    replies.chain([Reply::Exited(status)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_gets_nothing_else_run() {
        for words in ["--list", "status --fabric=other"] {
            let arguments: Vec<_> = words.split(' ').map(String::from).collect();
            assert!(matches!(answer(&arguments, "fabric".as_ref())[..], [Reply::Exited(FAILED)]));
        }
    }
}
