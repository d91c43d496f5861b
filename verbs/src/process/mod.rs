//! What the kernel would keep for this process, and the calls that change it.

#![allow(unsafe_code, reason = "registers fork and exit handlers")]

mod attendance;
mod background;
mod cpu_access;
pub mod gpu;
mod owner;
pub mod polls;
pub mod progress;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::IoSlice;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use az::WrappingAs;
use rustc_hash::{FxBuildHasher, FxHashMap};
use softefa_device_model::abi::{Gid, QpNumber};
use softefa_fabric::topology::MAX_PORTS;
use softefa_os::caller;
use softefa_os::file_id::FileId;
use softefa_os::stderr::say;
use softefa_os::sync::locked;
use softefa_os::thread::RawThread;
use softefa_os::trycopy::signal::{self, Crash};

use self::background::Background;
pub use self::owner::is_attached;
pub use crate::diagnostics::backtrace::innermost_caller;
pub use crate::diagnostics::libefa::QpRequest;
use crate::diagnostics::{HAS_REFUSED, crash, python};
use crate::engine::channel::Channels;
use crate::engine::table::{self, Guard, Inside, LockedEngine};
use crate::engine::waits::WaitSampler;
use crate::engine::{Engine, EngineId};
use crate::error::{FORKED_WITHOUT_HANDLERS, Step};
use crate::memory::queued_copies;
use crate::node::Node;
use crate::uverbs::context::Context;
use crate::uverbs::{Driver, Effect, device_file};
use crate::{Error, uverbs};

unsafe extern "C" {
    /// This is glibc's variant of `atexit`, from `stdlib.h`, which passes on the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Exists while any device is open.
struct Attachment {
    contexts: FxHashMap<FileId, Context>,
    background: Background,
    /// A node that is made again, by the same hub or by the next, has other GIDs.
    first_card: Gid,
    /// If this is set, the attachment outlasts the last device.
    is_lasting: bool,
}

/// Commands take this lock, and then that of one engine. Posts and polls never take it.
struct ProcessState {
    attachment: Option<Attachment>,
    /// A channel may outlive its context.
    channels: Channels,
}

static STATE: Mutex<ProcessState> =
    Mutex::new(ProcessState { attachment: None, channels: Channels::with_hasher(FxBuildHasher) });

thread_local! {
    /// It has no destructor, because glibc aborts if it has no memory to register one.
    static HELD_ACROSS_FORK: ManuallyDrop<Cell<Option<Everything>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

struct Locked {
    state: MutexGuard<'static, ProcessState>,
    inside: Inside,
}

/// While this is held, no other thread is within softefa.
struct Everything {
    engines: [Guard; MAX_PORTS],
    locked: Locked,
    _listings: std::sync::RwLockWriteGuard<'static, ()>,
}

impl Locked {
    fn new() -> Result<Self, Error> {
        if owner::is_another_process() {
            return Err(Error::ForkedWithoutHandlers);
        }
        let inside = Inside::enter().ok_or(Error::Reentered)?;
        Ok(Self { state: locked(&STATE), inside })
    }

    fn with_engines(self) -> Everything {
        Everything {
            engines: table::lock_all(&self.inside),
            locked: self,
            _listings: softefa_os::loader::exclude_listings(),
        }
    }

    fn attach(&mut self, node: &Node) -> Result<&mut Attachment, Error> {
        let mut is_lasting = false;
        if let Some(old) = self.state.attachment.take_if(|it| it.first_card != node.cards[0].gid) {
            if !old.contexts.is_empty() {
                say("the node has been made anew, so the devices that this process opened earlier are dead");
            }
            is_lasting = old.is_lasting;
            self.detach(old);
        }
        match &mut self.state.attachment {
            Some(attachment) => Ok(attachment),
            vacant => {
                signal::install(on_fault);
                let engine = Engine::attach(node)?;
                if let Some(tracer) = engine.platform.telemetry.tracer() {
                    crash::watch(tracer.clone());
                }
                let sampler = WaitSampler::new(node.callers_make_progress());
                let background = Background::start(engine.port.waker().clone(), sampler)?;
                *table::lock(EngineId::FIRST, &self.inside) = Some(engine);
                owner::set_attached(true);
                node.settle();
                Ok(vacant.insert(Attachment {
                    contexts: FxHashMap::default(),
                    background,
                    first_card: node.cards[0].gid,
                    is_lasting,
                }))
            }
        }
    }

    fn detach(&self, attachment: Attachment) {
        owner::set_attached(false);
        let engines = table::take_all(&mut table::lock_all(&self.inside), false);
        attachment.background.stop();
        drop(engines);
    }

    /// Gives a new context the engine that has the fewest.
    fn add_context(&mut self, node: &Node, file: FileId, card: usize) -> Result<(), Error> {
        let Attachment { contexts, .. } = self.attach(node)?;
        let load = |id: &EngineId| contexts.values().filter(|context| context.engine == *id).count();
        let id = EngineId::all().min_by_key(load).unwrap_or_default();
        contexts.insert(file, Context::new(card, id));
        if table::lock(id, &self.inside).is_none() {
            let engine = LockedEngine::new(EngineId::FIRST, &self.inside).sibling(id);
            *table::lock(id, &self.inside) = Some(engine);
        }
        Ok(())
    }
}

/// Runs in the signal handler, for every fault that is not a DMA's.
fn on_fault(address: u64) {
    if caller::is_inside() && owner::is_another_process() {
        let line = ["softefa: ", FORKED_WITHOUT_HANDLERS, "\n"].map(|part| IoSlice::new(part.as_bytes()));
        let _ = rustix::io::writev(rustix::stdio::stderr(), &line);
    }
    cpu_access::on_fault(address);
}

/// Runs `act` for something that belongs to no context.
fn with_any_engine<T>(act: impl FnOnce(&mut Engine) -> T) -> Option<T> {
    table::with(EngineId::FIRST, act)
}

/// Registers the fork and exit handlers before it locks, because they take our lock inside libc's own.
fn lock_with_handlers() -> Result<Locked, Error> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        on_exit(before_exit, std::ptr::null_mut());
    });
    Locked::new()
}

fn stay_attached(node: &Node) -> Result<(), Error> {
    lock_with_handlers()?.attach(node).map(|attachment| attachment.is_lasting = true)
}

/// Opens the node's `uverbs<card>`. The first open attaches the process to the fabric.
pub fn open(node: &Node, card: usize, close_on_exec: bool) -> Result<OwnedFd, Error> {
    let system = &node.cards[0].system;
    if card >= node.cards.len() || system.is_missing(card) {
        return Err(Error::NoSuchCard(card));
    }
    if system.is_denied(card) {
        return Err(Error::DeniedDevice(card));
    }
    python::find_interpreter();
    let fd = device_file::create(card, close_on_exec)?;
    let file = FileId::of(&fd).step("identify the device file")?;
    lock_with_handlers()?.add_context(node, file, card)?;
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
    let Locked { state, inside } = &mut Locked::new()?;
    let ProcessState { attachment, channels } = &mut **state;
    let context = attachment.as_mut().and_then(|it| it.contexts.get_mut(&file)).ok_or(Error::Inherited)?;
    let mut engine = LockedEngine::new(context.engine, inside);
    // A real card has seen every doorbell that was rung before a command.
    engine.with_idle_others(|engine| _ = engine.step());
    // SAFETY: the caller makes the same promise.
    unsafe { uverbs::serve(&mut Driver { engine, context, file: fd }, channels, argument) }
}

/// Says whether this thread's calls have been refused since it last asked.
pub fn has_refused() -> bool {
    HAS_REFUSED.take()
}

pub fn refused_by_library(card: usize, verb: &'static str, error: &Error) {
    with_any_engine(|engine| engine.platform.diagnostics.refused(card, verb, error));
}

/// Explains a QP that libefa has refused with `errno`, without asking the kernel.
pub fn qp_refused_by_library(card: usize, request: &QpRequest, errno: i32) {
    with_any_engine(|engine| {
        let error = request.explain(engine.cards[card].profile(), errno);
        engine.platform.diagnostics.refused(card, "create_qp", &error);
    });
}

pub fn post_refused_by_library(engine: EngineId, qp: u16, verb: &'static str, error: &Error) {
    table::with(engine, |engine| engine.platform.diagnostics.refused_post(QpNumber(qp), verb, error));
}

/// Destroys what a device or a channel holds. A device lasts until its last descriptor is closed, and a channel until
/// the one that it was made with is.
pub fn release(fd: BorrowedFd) {
    let (Ok(file), Ok(mut locked)) = (FileId::of(fd), Locked::new()) else { return };
    locked.state.channels.remove(&file);
    let Some(Attachment { contexts, .. }) = &mut locked.state.attachment else { return };
    if let Some(mut context) = contexts.remove(&file) {
        let mut engine = LockedEngine::new(context.engine, &locked.inside);
        engine.with_idle_others(Engine::flush);
        engine.look_for_missed_hooks();
        engine.look_for_leaks(context.card, || context.census());
        Driver { engine, context: &mut context, file: fd }.destroy_all();
    }
    if let Some(attachment) = locked.state.attachment.take_if(|it| it.contexts.is_empty() && !it.is_lasting) {
        locked.detach(attachment);
    }
}

/// Moves a [private descriptor](softefa_os::private_fd) whose number the program is about to take.
pub fn relocate(number: RawFd) {
    // No other thread is about to use the old number while this is held.
    let _everything = Locked::new().map(Locked::with_engines);
    softefa_os::private_fd::relocate(number);
}

extern "C" fn before_fork() {
    let locked = Locked::new().ok();
    if let Some(Locked { state, inside }) = &locked
        && let Some(Attachment { contexts, .. }) = &state.attachment
    {
        let pinned: Vec<_> = contexts.values().flat_map(Context::huge_ranges).collect();
        caller::enter(|| LockedEngine::new(EngineId::FIRST, inside).inspect_fork(&pinned));
    }
    HELD_ACROSS_FORK.with(|held| held.set(locked.map(Locked::with_engines)));
}

extern "C" fn after_fork_in_parent() {
    HELD_ACROSS_FORK.with(|held| held.take());
}

/// The queues stay the parent's. A device that the child opens attaches anew.
extern "C" fn after_fork_in_child() {
    signal::adopt_after_fork();
    RawThread::forget_all_after_fork();
    crate::node::unsettle();
    queued_copies::forget_after_fork();
    let Some(mut everything) = HELD_ACROSS_FORK.with(|held| held.take()) else { return };
    owner::set_attached(false);
    caller::enter(move || {
        everything.locked.state.channels.clear();
        std::mem::forget(everything.locked.state.attachment.take());
        table::take_all(&mut everything.engines, true).into_iter().for_each(Engine::abandon);
    });
}

/// A real card has seen the doorbells of a program that posts and exits at once.
extern "C" fn before_exit(status: c_int, _: *mut c_void) {
    // A handler that has jumped out of a fault has never returned to say so.
    if status == 0 {
        crash::record(Crash::Survived);
    }
    caller::enter(|| {
        let Ok(Locked { state, inside }) = &Locked::new() else { return };
        let Some(Attachment { contexts, .. }) = &state.attachment else { return };
        for context in contexts.values() {
            let mut engine = LockedEngine::new(context.engine, inside);
            engine.flush();
            engine.look_for_missed_hooks();
            engine.look_for_leaks(context.card, || context.census());
        }
        let telemetry = &LockedEngine::new(EngineId::FIRST, inside).platform.telemetry;
        telemetry.finish_capture();
        telemetry.set_exit_status(status.wrapping_as());
    });
}
