//! `--gdb`: writes the commands that attach gdb, and that give it the modules' symbols.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{self, Path};

use softefa_fabric::topology::NodeName;
use softefa_os::stderr::say;

use crate::image::Kernel;
use crate::image::modules::Module;

pub const SOCKET: &str = "gdb";
const SCRIPT: &str = "attach.gdb";
const SYMBOLS: &str = "symbols.gdb";
/// The script makes this file, to have the guest stopped once its modules are loaded.
const WANTS_STOP: &str = "wants-stop";

pub fn invite(node: &NodeName, kernel: &Kernel, modules: &[Module]) -> io::Result<()> {
    modules.iter().try_for_each(|module| module.write_here().map(drop))?;
    let [image, socket, script, symbols, wants_stop] =
        [&*kernel.symbols, SOCKET.as_ref(), SCRIPT.as_ref(), SYMBOLS.as_ref(), WANTS_STOP.as_ref()]
            .map(path::absolute);
    let [image, socket, script, symbols, wants_stop] =
        [image?, socket?, script?, symbols?, wants_stop?].map(|it| it.display().to_string());
    let commands = format!(
        "set confirm off\ntarget remote {socket}\nappend binary value {wants_stop} 1\ncontinue\nsource {symbols}\n\
         echo The modules are loaded, and the driver has yet to probe.\\n\n"
    );
    fs::write(SCRIPT, commands)?;
    say(format_args!("{node} waits for: gdb {image} -ex 'target remote {socket}'"));
    say(format_args!("  or, to stop before the driver probes and have its symbols: gdb {image} -x {script}"));
    Ok(())
}

/// The guest chooses these words, so none may be more than a name or a number to gdb.
pub fn add_symbols(module: &str, sections: &[(String, String)]) -> io::Result<()> {
    let is_plain = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    let file = path::absolute(format!("{module}.ko"))?;
    if !is_plain(module) || !file.exists() {
        return Ok(());
    }
    let sections = sections.iter().map(|(name, address)| (name, address.trim()));
    let options: String = sections
        .filter(|(name, address)| is_plain(name) && is_plain(address) && !name.ends_with("tab"))
        .map(|(name, address)| format!(" -s {name} {address}"))
        .collect();
    writeln!(
        File::options().append(true).create(true).open(SYMBOLS)?,
        "add-symbol-file \"{}\"{options}",
        file.display()
    )
}

pub fn wants_stop() -> bool {
    fs::remove_file(Path::new(WANTS_STOP)).is_ok()
}
