//! The second machine of a recording. It lends an endpoint to each connection, for as long as that lasts.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softefa_device_model::abi::Gid;
use softefa_os::stderr::say;

use super::endpoint::{Address, Endpoint, Options};
use super::recording::Machine;

pub const PORT: u16 = 7472;
/// The listener may be started this long after the recording.
const START_UP: Duration = Duration::from_secs(30);
/// No question keeps a connection for longer.
const SILENCE: Duration = Duration::from_secs(180);
const MAX_MESSAGE: u64 = 4096;
/// An endpoint is lent with this many receives posted.
const RECEIVES: usize = 8;

#[derive(Serialize, Deserialize)]
enum Request {
    Describe,
    /// The endpoint gets an AH for this card.
    Lend(Gid),
    Finish,
}

pub struct PeerLink(TcpStream);

impl PeerLink {
    pub fn connect(address: &str) -> Result<Self> {
        let started = Instant::now();
        loop {
            match TcpStream::connect(address) {
                Err(error)
                    if error.kind() == io::ErrorKind::ConnectionRefused && started.elapsed() < START_UP =>
                {
                    std::thread::sleep(Duration::from_millis(50));
                }
                // The address stays out of the message, which may end up in the recording.
                stream => {
                    return Self::over(stream.context(
                        "cannot reach the peer; run `softefa conformance record --listen` there",
                    )?);
                }
            }
        }
    }

    fn over(stream: TcpStream) -> Result<Self> {
        stream.set_read_timeout(Some(SILENCE))?;
        Ok(Self(stream))
    }

    fn send(&self, message: &impl Serialize) -> Result<()> {
        Ok((&self.0).write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    /// Each connection carries one message each way, so no byte is read too far.
    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let mut line = String::new();
        BufReader::new((&self.0).take(MAX_MESSAGE)).read_line(&mut line).context("the peer is silent")?;
        serde_json::from_str(&line).context("the other end is not `softefa conformance record`")
    }

    fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?;
        match self.receive::<Result<T, String>>()? {
            Ok(reply) => Ok(reply),
            Err(failure) => bail!("on the peer, {}", failure.escape_debug()),
        }
    }

    pub fn describe(&self) -> Result<Machine> {
        self.call(&Request::Describe)
    }

    pub(super) fn borrow_endpoint(&self, own_card: Gid) -> Result<Address> {
        self.call(&Request::Lend(own_card))
    }

    pub fn finish(&self) -> Result<()> {
        self.send(&Request::Finish)
    }

    fn lend(&self, card: Gid) -> Result<()> {
        let prepare = || {
            let endpoint = Endpoint::open(Options::default())?;
            (0..RECEIVES).try_for_each(|_| endpoint.qp.receive(endpoint.region.first(64)))?;
            anyhow::Ok((endpoint.address()?, endpoint.pd.ah(card)?, endpoint))
        };
        let lent = prepare();
        self.send(&lent.as_ref().map(|(address, ..)| address).map_err(ToString::to_string))?;
        // The end of the connection returns the endpoint.
        Ok((&self.0).read(&mut [0]).map(drop)?)
    }
}

/// Serves one recording, and returns when that is complete.
pub fn listen(address: &str, machine: &Machine) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    say(format_args!("waiting on {address} for `softefa conformance record --peer`"));
    loop {
        let link = PeerLink::over(listener.accept().context("cannot accept a connection")?.0)?;
        let served = match link.receive() {
            Ok(Request::Describe) => link.send(&Ok::<_, String>(machine)),
            Ok(Request::Lend(card)) => link.lend(card),
            Ok(Request::Finish) => return Ok(()),
            Err(error) => Err(error),
        };
        if let Err(error) = served {
            say(format_args!("{error:#}"));
        }
    }
}
