//! A FIFO in a run's directory, through which any process of the run tells it something.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags};

#[derive(Clone, Copy)]
pub enum Topic {
    /// The exit status alone would not do, because a script or a launcher may ignore it.
    Panics,
    /// Each line says how a process has lost the shim.
    Bypasses,
}

impl Topic {
    fn file_name(self) -> &'static str {
        match self {
            Self::Panics => "softefa-panics",
            Self::Bypasses => "softefa-bypasses",
        }
    }

    /// Does nothing if the FIFO is full, or if the directory is not a run's, as in a container. It does not
    /// allocate, so it is safe after `vfork`.
    pub fn post<const N: usize>(self, run_directory: &Path, parts: [&[u8]; N]) {
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        if let Ok(directory) = rustix::fs::open(run_directory, flags | OFlags::PATH, Mode::empty())
            // As a reader too, it cannot get SIGPIPE.
            && let Ok(fifo) = rustix::fs::openat(directory, self.file_name(), flags | OFlags::RDWR, Mode::empty())
        {
            let _ = rustix::io::writev(fifo, &parts.map(IoSlice::new));
        }
    }
}

pub struct RunFifo(OwnedFd);

impl RunFifo {
    pub fn create(run_directory: &Path, topic: Topic) -> io::Result<Self> {
        let path = run_directory.join(topic.file_name());
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        // As a writer too, it never sees an end of file.
        Ok(Self(rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn has_posts(&self) -> bool {
        rustix::io::ioctl_fionread(&self.0).is_ok_and(|unread| unread > 0)
    }

    /// Takes what has been posted, up to the usual size of a pipe.
    pub fn take(&self) -> String {
        let mut bytes = vec![0; 64 << 10];
        let length = rustix::io::read(&self.0, &mut bytes).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    }
}

impl AsFd for RunFifo {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
