//! The man page and the shell completions, for `make dist`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use clap_complete::Shell;

/// `share` is laid out like `/usr/share`.
pub fn write(all: &clap::Command, share: &Path) -> Result<u8> {
    let visible = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let about = all.get_about().cloned().unwrap_or_default();
    let mut command =
        clap::Command::new("softefa").version(env!("CARGO_PKG_VERSION")).about(about).subcommands(visible);
    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "softefa"),
        (Shell::Zsh, "zsh/vendor-completions", "_softefa"),
        (Shell::Fish, "fish/vendor_completions.d", "softefa.fish"),
    ] {
        fs::create_dir_all(share.join(directory))?;
        clap_complete::generate(
            shell,
            &mut command,
            "softefa",
            &mut File::create(share.join(directory).join(name))?,
        );
    }
    fs::create_dir_all(share.join("man/man1"))?;
    clap_mangen::generate_to(command, share.join("man/man1"))?;
    Ok(0)
}
