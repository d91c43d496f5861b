//! The stand-in for `ssh` in a run whose nodes look like hosts. It is this program under that name.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use softefa_fabric::environment::Settings;
use softefa_fabric::topology::NodeName;
use softefa_fabric::{environment, placement};
use softefa_os::stderr::say;

pub const NAME: &str = "ssh";
/// These options of OpenSSH take a value.
const WITH_VALUE: &[u8] = b"BbcDEeFIiJLlmOoPpQRSWw";
/// OpenSSH exits with this status when it fails itself.
const FAILED: u8 = 255;

#[derive(Debug, Default, PartialEq)]
struct Request<'a> {
    host: &'a str,
    command: &'a [OsString],
    without_input: bool,
}

/// Options may come on either side of the destination.
fn parse(mut words: &[OsString]) -> Option<Request<'_>> {
    let mut request = Request::default();
    let mut options_ended = false;
    while let [word, rest @ ..] = words {
        match word.as_bytes() {
            b"--" if !options_ended => options_ended = true,
            [b'-', letters @ ..] if !options_ended => {
                let flags =
                    letters.iter().position(|letter| WITH_VALUE.contains(letter)).unwrap_or(letters.len());
                request.without_input |= letters[..flags].contains(&b'n');
                if flags + 1 == letters.len() {
                    words = rest.get(1..)?;
                    continue;
                }
            }
            _ if request.host.is_empty() => request.host = host_in(word.to_str()?)?,
            _ => break,
        }
        words = rest;
    }
    Some(Request { command: words, ..request })
}

fn host_in(destination: &str) -> Option<&str> {
    let host = destination.rsplit(['@', '/']).next()?;
    if destination.starts_with("ssh://") { host.split(':').next() } else { Some(host) }
}

fn node_named(host: &str) -> Option<NodeName> {
    let fabric = Settings::from_environment().ok()?.fabric?;
    let by_name = || host.parse().ok().filter(|node| fabric.address_of(node).is_some());
    host.parse().ok().and_then(|address| fabric.node_at(address)).or_else(by_name)
}

pub fn run() -> u8 {
    let words: Vec<_> = env::args_os().skip(1).collect();
    let request = parse(&words).unwrap_or_default();
    let command = match node_named(request.host) {
        Some(node) => Some(on_node(&node, &request)),
        None => real_ssh(&words),
    };
    match command {
        Some(mut command) => say(format_args!(
            "ssh: cannot run {}: {}",
            command.get_program().to_owned().display(),
            command.exec()
        )),
        None => say(format_args!(
            "ssh: `{}` is not a node of this run, and there is no other ssh on PATH",
            request.host
        )),
    }
    FAILED
}

/// Makes the command as sshd would, except that the caller's variables stay.
fn on_node(node: &NodeName, request: &Request) -> Command {
    let is_usable =
        |shell: &PathBuf| shell.exists() && !shell.ends_with("nologin") && !shell.ends_with("false");
    let shell =
        env::var_os("SHELL").map(PathBuf::from).into_iter().chain(["/bin/bash".into()]).find(is_usable);
    let mut command = Command::new(shell.unwrap_or("/bin/sh".into()));
    match request.command {
        [] => command.arg("-l"),
        words => command.arg("-c").arg(words.join(OsStr::new(" "))),
    };
    for name in placement::RANK_VARIABLES.into_iter().chain([environment::NODES]) {
        command.env_remove(name);
    }
    command.envs([placement::record_of_login(node, &environment::choice().unwrap_or_default())]);
    if let Some(home) =
        env::home_dir().filter(|home| rustix::fs::access(home, rustix::fs::Access::EXEC_OK).is_ok())
    {
        command.current_dir(home);
    }
    command.env(environment::NODE, node.as_str()).stdin(if request.without_input {
        Stdio::null()
    } else {
        Stdio::inherit()
    });
    command
}

fn real_ssh(words: &[OsString]) -> Option<Command> {
    let is_stand_in =
        |path: &PathBuf| path.parent().and_then(Path::parent).is_some_and(crate::scratch::is_scratch);
    let path = env::var_os("PATH")?;
    let mut command = Command::new(
        env::split_paths(&path).map(|it| it.join(NAME)).find(|path| path.is_file() && !is_stand_in(path))?,
    );
    command.args(words);
    Some(command)
}

#[cfg(test)]
mod tests {
    fn parsed(line: &str) -> (String, String, bool) {
        let words: Vec<_> = line.split(' ').map(Into::into).collect();
        let request = super::parse(&words).unwrap();
        (
            request.host.into(),
            request.command.join(" ".as_ref() as &std::ffi::OsStr).into_string().unwrap(),
            request.without_input,
        )
    }

    #[test]
    fn the_destination_is_found_among_the_options() {
        assert_eq!(parsed("-xn -o A=n -p22 me@node1 -l me ls -l"), ("node1".into(), "ls -l".into(), true));
        assert_eq!(
            parsed("-oConnectTimeout=2 -- ssh://me@node1:22 -x"),
            ("node1".into(), "-x".into(), false)
        );
    }
}
