//! What the kernel would keep for this process, and the calls that change it.

#![allow(unsafe_code, reason = "registers fork and exit handlers")]

mod cpu_access;
pub mod gpu;
pub mod polls;
pub mod progress;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, TryLockError};

use az::WrappingAs;
use rustc_hash::{FxBuildHasher, FxHashMap};
use softefa_device_model::abi::QpNumber;
use softefa_os::file_id::FileId;
use softefa_os::sync::locked;
use softefa_os::trycopy::signal;

use self::progress::Background;
pub use crate::diagnostics::libefa::QpRequest;
use crate::diagnostics::{HAS_REFUSED, python};
use crate::engine::Engine;
use crate::engine::channel::Channels;
use crate::error::Step;
use crate::node::Node;
use crate::uverbs::context::Context;
use crate::uverbs::{Driver, Effect, device_file};
use crate::{Error, uverbs};

unsafe extern "C" {
    /// This is glibc's variant of `atexit`, from `stdlib.h`, which passes on the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Exists while any device is open.
pub(crate) struct Attachment {
    pub engine: Engine,
    contexts: FxHashMap<FileId, Context>,
    background: Background,
    /// If this is set, the attachment outlasts the last device.
    is_lasting: bool,
}

pub(crate) struct ProcessState {
    pub attachment: Option<Attachment>,
    /// A channel may outlive its context.
    channels: Channels,
}

static STATE: Mutex<ProcessState> =
    Mutex::new(ProcessState { attachment: None, channels: Channels::with_hasher(FxBuildHasher) });
/// Counts the threads that wait for the lock. Pollers stand aside for them, since the lock is not fair.
static WAITING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// A signal handler that calls `exit` or a verb must not wait for the call that it interrupted.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    /// It has no destructor, because glibc aborts if it has no memory to register one.
    static HELD_ACROSS_FORK: ManuallyDrop<Cell<Option<Locked>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

struct Inside;

impl Inside {
    fn enter() -> Option<Self> {
        if INSIDE.replace(true) { None } else { Some(Self) }
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.set(false);
    }
}

pub(crate) struct Locked {
    state: MutexGuard<'static, ProcessState>,
    _inside: Inside,
}

impl Deref for Locked {
    type Target = ProcessState;

    fn deref(&self) -> &ProcessState {
        &self.state
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut ProcessState {
        &mut self.state
    }
}

impl ProcessState {
    pub fn lock() -> Result<Locked, Error> {
        if let Some(state) = Self::try_lock() {
            return Ok(state);
        }
        let inside = Inside::enter().ok_or(Error::Reentered)?;
        WAITING.fetch_add(1, Relaxed);
        let state = locked(&STATE);
        WAITING.fetch_sub(1, Relaxed);
        Ok(Locked { state, _inside: inside })
    }

    pub fn try_lock() -> Option<Locked> {
        let inside = Inside::enter().filter(|_| WAITING.load(Relaxed) == 0)?;
        let state = match STATE.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(_)) => unreachable!("a panic ends the process"),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(Locked { state, _inside: inside })
    }

    pub fn engine(&mut self) -> Option<&mut Engine> {
        self.attachment.as_mut().map(|attachment| &mut attachment.engine)
    }

    fn attach(&mut self, node: &Node) -> Result<&mut Attachment, Error> {
        match &mut self.attachment {
            Some(attachment) => Ok(attachment),
            vacant => {
                signal::install(cpu_access::on_fault);
                let engine = Engine::attach(node)?;
                let background = Background::start(engine.port.waker().clone())?;
                cpu_access::set_has_recorder(true);
                node.settle();
                Ok(vacant.insert(Attachment {
                    engine,
                    contexts: FxHashMap::default(),
                    background,
                    is_lasting: false,
                }))
            }
        }
    }
}

/// Runs `act` under the lock. Returns `None` if the process is not attached, or this thread has the lock.
fn with_engine<T>(act: impl FnOnce(&mut Engine) -> T) -> Option<T> {
    ProcessState::lock().ok()?.engine().map(act)
}

/// Registers the fork and exit handlers before it locks, because they take our lock inside libc's own.
fn lock_with_handlers() -> Result<Locked, Error> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        on_exit(before_exit, std::ptr::null_mut());
    });
    ProcessState::lock()
}

fn stay_attached(node: &Node) -> Result<(), Error> {
    lock_with_handlers()?.attach(node).map(|attachment| attachment.is_lasting = true)
}

/// Opens the node's `uverbs<card>`. The first open attaches the process to the fabric.
pub fn open(node: &Node, card: usize, close_on_exec: bool) -> Result<OwnedFd, Error> {
    if card >= node.cards.len() {
        return Err(Error::NoSuchCard(card));
    }
    python::find_interpreter();
    let fd = device_file::create(card, close_on_exec)?;
    let file = FileId::of(&fd).step("identify the device file")?;
    lock_with_handlers()?.attach(node)?.contexts.insert(file, Context::new(card));
    Ok(fd)
}

/// Serves `RDMA_VERBS_IOCTL`, whose header is at `argument`.
///
/// # Safety
///
/// Every address in the request must be unmapped, or name memory that the kernel could have written for
/// this ioctl. That holds for the rings and MRs that it makes too, for as long as they last.
pub unsafe fn ioctl(fd: BorrowedFd, argument: u64) -> Result<Effect, Error> {
    let file = FileId::of(fd).step("identify the device file")?;
    let state = &mut *ProcessState::lock()?;
    let Attachment { engine, contexts, .. } = state.attachment.as_mut().ok_or(Error::Inherited)?;
    let context = contexts.get_mut(&file).ok_or(Error::Inherited)?;
    // A real card has seen every doorbell that was rung before a command.
    engine.step();
    // SAFETY: the caller makes the same promise.
    unsafe { uverbs::serve(&mut Driver { engine, context, file: fd }, &mut state.channels, argument) }
}

/// Says whether this thread's calls have been refused since it last asked.
pub fn has_refused() -> bool {
    HAS_REFUSED.take()
}

pub fn refused_by_library(verb: &'static str, error: &Error) {
    with_engine(|engine| engine.platform.diagnostics.refused(0, verb, error));
}

/// Explains a QP that libefa has refused with `errno`, without asking the kernel.
pub fn qp_refused_by_library(card: usize, request: &QpRequest, errno: i32) {
    with_engine(|engine| {
        let error = request.explain(engine.cards[card].profile(), errno);
        engine.platform.diagnostics.refused(card, "create_qp", &error);
    });
}

pub fn post_refused_by_library(qp: u16, verb: &'static str, error: &Error) {
    with_engine(|engine| engine.platform.diagnostics.refused_post(QpNumber(qp), verb, error));
}

/// Destroys what a device or a channel holds, when the program closes its last descriptor of it.
pub fn release(fd: BorrowedFd) {
    let (Ok(file), Ok(mut state)) = (FileId::of(fd), ProcessState::lock()) else { return };
    state.channels.remove(&file);
    let Some(Attachment { engine, contexts, .. }) = &mut state.attachment else { return };
    if let Some(mut context) = contexts.remove(&file) {
        engine.release_held();
        engine.step();
        engine.look_for_leaks(context.card, || context.census());
        Driver { engine, context: &mut context, file: fd }.destroy_all();
    }
    if let Some(attachment) =
        state.attachment.take_if(|attachment| attachment.contexts.is_empty() && !attachment.is_lasting)
    {
        cpu_access::set_has_recorder(false);
        drop(state);
        attachment.background.stop();
    }
}

/// Moves a [private descriptor](softefa_os::private_fd) whose number the program is about to take.
pub fn relocate(number: RawFd) {
    // No other thread is about to use the old number while this is held.
    let _state = ProcessState::lock();
    softefa_os::private_fd::relocate(number);
}

extern "C" fn before_fork() {
    HELD_ACROSS_FORK.with(|held| held.set(ProcessState::lock().ok()));
}

extern "C" fn after_fork_in_parent() {
    HELD_ACROSS_FORK.with(|held| held.take());
}

/// The queues stay the parent's. A device that the child opens attaches anew.
extern "C" fn after_fork_in_child() {
    signal::adopt_after_fork();
    crate::node::unsettle();
    WAITING.store(0, Relaxed);
    let Some(mut state) = HELD_ACROSS_FORK.with(|held| held.take()) else { return };
    state.channels.clear();
    if let Some(Attachment { engine, contexts, background, .. }) = state.attachment.take() {
        std::mem::forget((contexts, background));
        engine.abandon();
    }
}

/// A real card has seen the doorbells of a program that posts and exits at once.
extern "C" fn before_exit(status: c_int, _: *mut c_void) {
    if let Ok(mut state) = ProcessState::lock()
        && let Some(Attachment { engine, contexts, .. }) = &mut state.attachment
    {
        engine.release_held();
        engine.step();
        for context in contexts.values() {
            engine.look_for_leaks(context.card, || context.census());
        }
        engine.platform.telemetry.finish_capture();
        engine.platform.telemetry.set_exit_status(status.wrapping_as());
    }
}
