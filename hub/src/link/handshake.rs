//! The start of a link: versions in the clear, then Noise with the shared key, then each host's id.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use az::Az;
use snow::{Builder, TransportState};
use softefa_fabric::topology::HostId;

use super::{LinkError, VERSION};
use crate::config::key::SharedKey;

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// The version follows this. Both stay in place, so that any two versions can refuse each other.
const MAGIC: [u8; 8] = *b"softefa\n";
const TIME_LIMIT: Duration = Duration::from_secs(5);
const LONGEST_MESSAGE: usize = u8::MAX as usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Caller,
    Listener,
}

/// A connection whose other end has the key.
pub(crate) struct Authenticated {
    pub socket: TcpStream,
    pub cipher: TransportState,
    pub host: HostId,
}

struct Handshake {
    socket: TcpStream,
    deadline: Instant,
}

impl Handshake {
    fn read(&mut self, into: &mut [u8]) -> Result<(), LinkError> {
        // It is read byte by byte, so that a trickle cannot outlast the deadline.
        for byte in into.chunks_mut(1) {
            let left = self.deadline.checked_duration_since(Instant::now()).ok_or(LinkError::Silent)?;
            self.socket.set_read_timeout(Some(left))?;
            self.socket.read_exact(byte)?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Vec<u8>, LinkError> {
        let mut length = [0];
        self.read(&mut length)?;
        let mut message = vec![0; length[0].into()];
        self.read(&mut message).map(|()| message)
    }

    fn send(&mut self, write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>) -> Result<(), LinkError> {
        let mut frame = [0; 1 + LONGEST_MESSAGE];
        let length = write(&mut frame[1..])?;
        frame[0] = length.az();
        Ok(self.socket.write_all(&frame[..=length])?)
    }
}

pub(crate) fn authenticate(
    socket: TcpStream,
    side: Side,
    key: &SharedKey,
    own: HostId,
) -> Result<Authenticated, LinkError> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    let mut peer = Handshake { socket, deadline: Instant::now() + TIME_LIMIT };
    let preamble = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    peer.socket.write_all(&preamble)?;
    let (mut magic, mut version) = ([0; MAGIC.len()], [0; 4]);
    peer.read(&mut magic)?;
    if magic != MAGIC {
        return Err(LinkError::OtherProtocol);
    }
    peer.read(&mut version)?;
    if u32::from_le_bytes(version) != VERSION {
        return Err(LinkError::Version(u32::from_le_bytes(version)));
    }

    let builder = Builder::new(PATTERN.parse()?).prologue(&preamble)?.psk(0, &key.0)?;
    let mut noise = if side == Side::Caller { builder.build_initiator() } else { builder.build_responder() }?;
    while !noise.is_handshake_finished() {
        if noise.is_my_turn() {
            peer.send(|frame| noise.write_message(&[], frame))?;
        } else if noise.read_message(&peer.receive()?, &mut [0; LONGEST_MESSAGE]).is_err() {
            // An empty message fails there in the same way, and so tells the other side why.
            let _ = peer.send(|_| Ok(0));
            return Err(LinkError::Key);
        }
    }
    // A recording of the first message would get this far, and no further.
    let (mut cipher, mut host) = (noise.into_transport_mode()?, [0; 8]);
    peer.send(|frame| cipher.write_message(&own.0.to_le_bytes(), frame))?;
    cipher.read_message(&peer.receive()?, &mut host)?;
    peer.socket.set_nonblocking(true)?;
    Ok(Authenticated { socket: peer.socket, cipher, host: HostId(u64::from_le_bytes(host)) })
}
