//! Files and directories that every user can read, whatever the umask.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Does what `create_dir_all` does, and gives each new directory mode 0755.
pub fn make_public_directory(path: &Path) -> io::Result<()> {
    let made = match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            make_public_directory(path.parent().ok_or(error)?).and_then(|()| fs::create_dir(path))
        }
        made => made,
    };
    match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

/// Replaces the file whole, so that no reader sees part of it. Anyone may read it, whatever the umask.
pub fn write_public_file(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let draft = directory.join(".draft");
    let write = || fs::write(&draft, &contents);
    write().or_else(|_| {
        let _ = fs::remove_file(&draft);
        make_public_directory(directory).and_then(|()| write())
    })?;
    fs::set_permissions(&draft, Permissions::from_mode(0o444))?;
    fs::rename(draft, path)
}
