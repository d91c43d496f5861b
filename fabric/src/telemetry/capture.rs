//! Takes a record of each packet off the data path, and appends it to a spool file.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use az::{Az, WrappingAs};
use crossbeam_queue::ArrayQueue;
use softefa_device_model::abi::Gid;
use softefa_device_model::platform::{Ack, Header, SharedBytes, TxPacket};
use softefa_os::private_fd::PrivateFd;
use softefa_os::sync::locked;
use softefa_os::thread::RawThread;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const QUEUE_LENGTH: usize = 1 << 16;
const WRITE_INTERVAL: Duration = Duration::from_millis(1);
const BATCH: usize = 256;

/// The header of a captured packet. Captures are stored, and `packaging/softefa.lua` reads them, so a change
/// to this layout needs a new version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Framing {
    version: u8,
    flags: u8,
    /// An ACK has zero here, and a NAK the `vendor_err` that it gives the requester.
    vendor_err: u16,
    pub payload_length: u32,
    destination: Gid,
    header: Header,
}

impl Framing {
    const VERSION: u8 = 1;
    /// ACKs have their own version, so that a dissector which does not know them takes none for a packet.
    const VERSION_OF_ACKS: u8 = 2;
    const IS_RESPONSE: u8 = 1;
    const IS_LOST: u8 = 1 << 1;
}

/// One packet in the spool file. Its size divides a page, so a full disk cuts no record in two.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// The time is in nanoseconds since 1970.
    pub time: u64,
    pub framing: Framing,
    payload: [u8; 168],
}

const _: () = assert!(size_of::<Record>() == 256);

impl Record {
    pub fn is_ack(&self) -> bool {
        self.framing.version == Framing::VERSION_OF_ACKS
    }

    /// Returns the framing and as much of the payload as was kept.
    pub fn frame(&self) -> &[u8] {
        let Framing { flags, payload_length, .. } = self.framing;
        let kept =
            if flags & Framing::IS_LOST == 0 { self.payload.len().min(payload_length as usize) } else { 0 };
        &self.as_bytes()[size_of::<u64>()..][..size_of::<Framing>() + kept]
    }
}

struct Spool {
    queue: ArrayQueue<Record>,
    file: PrivateFd,
    is_closing: AtomicBool,
}

impl Spool {
    fn drain(&self) {
        let mut batch = Vec::new();
        while !self.queue.is_empty() {
            batch.clear();
            batch.extend(std::iter::from_fn(|| self.queue.pop()).take(BATCH));
            // What is not written shows as the difference from the cards' counters.
            if let Ok(file) = self.file.get() {
                let _ = rustix::io::write(file, batch.as_bytes());
            }
        }
    }
}

pub(crate) struct CaptureWriter {
    spool: Arc<Spool>,
    /// Only [`CaptureWriter::finish`] takes this lock.
    thread: Mutex<Option<RawThread>>,
}

impl CaptureWriter {
    pub fn start(file: PrivateFd) -> io::Result<Self> {
        let spool = Arc::new(Spool { queue: ArrayQueue::new(QUEUE_LENGTH), file, is_closing: false.into() });
        let its_spool = spool.clone();
        let thread = RawThread::spawn(c"softefa-capture", move || {
            while !its_spool.is_closing.load(Acquire) {
                thread::sleep(WRITE_INTERVAL);
                its_spool.drain();
            }
        })?;
        Ok(Self { spool, thread: Mutex::new(Some(thread)) })
    }

    #[cold]
    pub fn push(&self, own: Gid, packet: &TxPacket) {
        let is_lost = packet.payload.len() < packet.length;
        let framing = Framing {
            version: Framing::VERSION,
            flags: (u8::from(packet.is_response) * Framing::IS_RESPONSE)
                | (u8::from(is_lost) * Framing::IS_LOST),
            vendor_err: 0,
            payload_length: packet.length.az(),
            destination: packet.to,
            header: Header { source: own, ..*packet.header },
        };
        self.queue(framing, packet.payload);
    }

    /// `header` is that of the packet which is being answered.
    #[cold]
    pub fn push_ack(&self, own: Gid, header: &Header, ack: Ack) {
        if header.flags & Header::DATAGRAM == 0 {
            let framing = Framing {
                version: Framing::VERSION_OF_ACKS,
                flags: 0,
                vendor_err: ack.map_or_else(|nak| nak.status() as u16, |()| 0),
                payload_length: 0,
                destination: header.source,
                header: Header { source: own, ..*header },
            };
            self.queue(framing, &[]);
        }
    }

    /// Takes no lock and never waits, so a full queue drops the record.
    fn queue(&self, mut framing: Framing, payload: &SharedBytes) {
        // Otherwise a thread that goes on sending could keep `finish` from emptying the queue.
        if self.spool.is_closing.load(Relaxed) {
            return;
        }
        // In a capture this byte is the high one of the opcode.
        framing.header.ordinal = 0;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().wrapping_as();
        let payload = std::array::from_fn(|index| payload.get(index).map_or(0, |byte| byte.load(Relaxed)));
        let _ = self.spool.queue.push(Record { time, framing, payload });
    }

    /// Stops the capture, and returns once every queued record is in the file.
    pub fn finish(&self) {
        self.spool.is_closing.store(true, Release);
        let mut thread = locked(&self.thread);
        if let Some(thread) = thread.take() {
            thread.join();
        }
        self.spool.drain();
    }
}

impl Drop for CaptureWriter {
    fn drop(&mut self) {
        self.finish();
    }
}
