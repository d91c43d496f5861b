//! softefa's messages to its user.

use std::fmt::Display;

use rustix::event::{PollFd, PollFlags};

/// Escapes control characters, so that a name cannot steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Writes one line to stderr. Stdout belongs to the command, and a closed stderr is no reason to fail.
pub fn say(message: impl Display) {
    // The line goes out in one write, and without the lock that a forked child could inherit.
    let line = format!("softefa: {}\n", printable(&message.to_string()));
    // Writing to a pipe that has no reader would kill the program.
    let mut fds = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::empty())];
    if rustix::event::poll(&mut fds, Some(&Default::default())) == Ok(1) {
        return;
    }
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), line.as_bytes()));
}
