//! A stream of messages to one host, as Noise records on a socket that never blocks.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use az::Az;
use snow::TransportState;
use softefa_device_model::platform::SharedBytes;

use super::LinkError;
use super::buffer::Buffer;
use super::handshake::Authenticated;
use super::io_backend::{IoOp, Transfer};
use super::message::Message;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// After this much silence a link counts as cut, and the cards' own timeouts start.
const LONGEST_SILENCE: Duration = Duration::from_millis(1500);

const TAG: usize = 16;
const LONGEST_RECORD: usize = u16::MAX as usize;
const READ_SIZE: usize = 256 << 10;
/// Packets stay in their rings while more bytes than this are unsent.
const BACKLOG: usize = 1 << 20;

/// The messages that have yet to be sealed.
#[derive(Default)]
pub(crate) struct Outbox {
    plain: Buffer,
    sealed: Buffer,
}

impl Outbox {
    pub fn post(&mut self, message: &Message, payload: &SharedBytes) {
        message.write(payload, &mut self.plain);
    }

    pub fn has_room(&self) -> bool {
        self.plain.data().len() + self.sealed.data().len() < BACKLOG
    }
}

pub(crate) struct Connection {
    pub socket: TcpStream,
    pub outbox: Outbox,
    cipher: TransportState,
    sealed: Buffer,
    /// Holds the messages that have come. The last may lack its end.
    pub inbox: Buffer,
    heard_at: Instant,
    spoke_at: Instant,
}

impl Connection {
    pub fn new(Authenticated { socket, cipher, .. }: Authenticated) -> Self {
        Self {
            socket,
            outbox: Outbox::default(),
            cipher,
            sealed: Buffer::default(),
            inbox: Buffer::default(),
            heard_at: Instant::now(),
            spoke_at: Instant::now(),
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbox.sealed.data().is_empty() || !self.outbox.plain.data().is_empty()
    }

    /// Returns a send, which may be empty, and a receive. Their results go to [`Connection::transferred`].
    pub fn transfers(&mut self, now: Instant) -> [Transfer<'_>; 2] {
        if now.duration_since(self.spoke_at) >= HEARTBEAT_INTERVAL && !self.has_unsent() {
            self.outbox.post(&Message::Heartbeat, &[]);
        }
        let Outbox { plain, sealed } = &mut self.outbox;
        for chunk in plain.data().chunks(LONGEST_RECORD - TAG) {
            let (length, record) = sealed.space(2 + chunk.len() + TAG).split_at_mut(2);
            let written = self.cipher.write_message(chunk, record).expect("a chunk fits a record");
            length.copy_from_slice(&written.az::<u16>().to_be_bytes());
            sealed.fill(2 + written);
            self.spoke_at = now;
        }
        plain.consume(plain.data().len());
        [IoOp::Send(sealed.data()), IoOp::Receive(self.sealed.space(READ_SIZE))]
            .map(|op| Transfer { socket: self.socket.as_fd(), op })
    }

    /// Takes the results of the transfers, and says whether any byte moved.
    pub fn transferred(&mut self, now: Instant, results: [io::Result<usize>; 2]) -> Result<bool, LinkError> {
        let [sent, received] = results.map(|result| match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some),
        });
        // What has come is read first: it may say why a send has failed.
        match received? {
            Some(0) => Err(LinkError::Closed),
            Some(length) => {
                self.outbox.sealed.consume(sent.ok().flatten().unwrap_or(0));
                self.sealed.fill(length);
                self.heard_at = now;
                self.open().map(|()| true)
            }
            None if now.duration_since(self.heard_at) >= LONGEST_SILENCE => Err(LinkError::Silent),
            None => {
                let sent = sent?.unwrap_or(0);
                self.outbox.sealed.consume(sent);
                Ok(sent > 0)
            }
        }
    }

    fn open(&mut self) -> Result<(), LinkError> {
        while let Some((length, rest)) = self.sealed.data().split_first_chunk()
            && let Some(record) = rest.get(..u16::from_be_bytes(*length).into())
        {
            let opened = self.cipher.read_message(record, self.inbox.space(record.len()))?;
            self.inbox.fill(opened);
            self.sealed.consume(2 + record.len());
        }
        Ok(())
    }
}
