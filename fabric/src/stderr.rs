//! How softefa speaks to its user.

use std::fmt::Display;

/// One line on stderr. Stdout belongs to the command, and a closed stderr is no reason to fail.
pub fn say(message: impl Display) {
    let mut line = String::from("softefa: ");
    for c in message.to_string().chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    // In one write, and without the lock that a forked child could inherit.
    line.push('\n');
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), line.as_bytes()));
}
