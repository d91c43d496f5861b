//! The guest's file systems and modules.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::channel;
use crate::channel::{INIT, Job, LIBRARIES, LOADER};

const NEW_ROOT: &str = "/new";
const OWN_FILES: &str = "/usr/local/lib/softefa";
/// The working directory is mounted here if the guest's system uses its own path.
const FALLBACK_DIRECTORY: &str = "/host";
const KERNEL_FILESYSTEMS: [(&str, &str); 3] = [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];

fn mount(kind: &str, source: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    let options = CString::new(options)?;
    let mounted = fs::create_dir_all(target)
        .and_then(|()| Ok(mount::mount(source, target, kind, MountFlags::empty(), &*options)?));
    mounted.with_context(|| format!("cannot mount {kind} on {}; is it in the kernel?", target.display()))
}

pub fn mount_kernel_filesystems() -> Result<()> {
    KERNEL_FILESYSTEMS.into_iter().try_for_each(|(kind, target)| mount(kind, kind, target, ""))
}

pub fn load_module(name: &str) -> Result<()> {
    // With no modprobe to do it, pass on what the kernel's command line has for the module.
    let command_line = fs::read_to_string("/proc/cmdline")?;
    let own = command_line
        .split_whitespace()
        .filter_map(|word| word.split_once('.').filter(|it| it.0.replace('-', "_") == name));
    let parameters = CString::new(own.map(|(_, parameter)| parameter).collect::<Vec<_>>().join(" "))?;
    let loaded = rustix::system::finit_module(File::open(channel::module_path(name))?, &parameters, 0);
    loaded.map_err(|errno| {
        let reason = match errno {
            Errno::NOEXEC => "it was built for another kernel".into(),
            Errno::NOENT => "it needs a symbol that nothing loaded has".into(),
            errno => errno.to_string(),
        };
        anyhow::anyhow!("cannot load the module {name}: {reason}")
    })
}

pub fn sections_of(module: &str) -> Vec<(String, String)> {
    let sections = fs::read_dir(format!("/sys/module/{module}/sections")).into_iter().flatten().flatten();
    let section =
        |it: fs::DirEntry| Some((it.file_name().into_string().ok()?, fs::read_to_string(it.path()).ok()?));
    sections.filter_map(section).collect()
}

/// Makes this program the guest's `softefa`. It keeps the host's libraries, which the initramfs has.
fn install_command(root: &Path) -> std::io::Result<()> {
    let [home, programs] = [OWN_FILES, "/usr/local/bin"].map(|it| root.join(&it[1..]));
    fs::create_dir_all(&home)?;
    mount::mount_bind("/", &home)?;
    fs::create_dir_all(&programs)?;
    let libraries = format!("{OWN_FILES}{LIBRARIES}");
    let script =
        format!("#!/bin/sh\nexec {libraries}/{LOADER} --library-path {libraries} {OWN_FILES}{INIT} \"$@\"\n");
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o755)
        .open(programs.join("softefa"))?
        .write_all(script.as_bytes())
}

/// The root is the host's directory under a tmpfs overlay, so a guest changes nothing in it.
pub fn enter_root(job: &Job) -> Result<()> {
    mount("virtiofs", channel::ROOT_TAG, "/lower", "")?;
    mount("tmpfs", "tmpfs", "/changes", "mode=755")?;
    fs::create_dir("/changes/upper")?;
    fs::create_dir("/changes/work")?;
    mount("overlay", "overlay", NEW_ROOT, "lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work")?;
    let inside = |path: &str| PathBuf::from(format!("{NEW_ROOT}{path}"));

    if job.has_modules_directory {
        let directory = inside("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
        mount("virtiofs", channel::MODULES_TAG, "/modules", "")?;
        fs::create_dir("/changes/modules")?;
        fs::create_dir("/changes/modules-work")?;
        mount(
            "overlay",
            "overlay",
            &directory,
            "lowerdir=/modules,upperdir=/changes/modules,workdir=/changes/modules-work",
        )?;
        for module in &job.modules {
            if let Some(replaced) = &module.replaces {
                mount::mount_bind(channel::module_path(&module.name), directory.join(replaced))?;
            }
        }
    }
    // The root may have a softefa of its own, which works as well.
    let _ = install_command(NEW_ROOT.as_ref());
    for (_, target) in KERNEL_FILESYSTEMS {
        fs::create_dir_all(inside(target))?;
        mount::mount_move(target, inside(target))?;
    }
    std::env::set_current_dir(NEW_ROOT)?;
    mount::mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")?;
    prepare_root()?;
    mount_shares(job)
}

fn prepare_root() -> Result<()> {
    mount("devpts", "devpts", "/dev/pts", "")?;
    for target in ["/dev/shm", "/tmp", "/run"] {
        mount("tmpfs", "tmpfs", target, "")?;
    }
    // A kernel may lack these.
    for (kind, target) in [("debugfs", "/sys/kernel/debug"), ("tracefs", "/sys/kernel/tracing")] {
        let _ = mount(kind, kind, target, "");
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    // The EFA installer lifts this limit too.
    Ok(setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })?)
}

fn mount_shares(job: &Job) -> Result<()> {
    let mut targets: Vec<_> = job.shares.iter().map(Path::new).collect();
    let holds_files = |path: &Path| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
    if holds_files(targets[0]) || targets[0].starts_with("/proc") || targets[0].starts_with("/sys") {
        targets[0] = Path::new(FALLBACK_DIRECTORY);
    }
    let mut parents_first: Vec<_> = targets.iter().zip(0..).collect();
    parents_first.sort();
    for (target, index) in parents_first {
        mount("virtiofs", &channel::share_tag(index), target, "")?;
    }
    Ok(std::env::set_current_dir(targets[0])?)
}
